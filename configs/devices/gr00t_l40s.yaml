# From inference_profiles.json of the Armory project (arXiv 2608.00337).
name: GR00T on an L40S, as published by the Armory project
forward_us: {1: 71800, 2: 76500, 4: 91800, 8: 136600, 9: 153500, 11: 214600, 16: 313800, 20: 385700}
