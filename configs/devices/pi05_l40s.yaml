# From inference_profiles.json of the Armory project (arXiv 2608.00337).
name: pi0.5 on an L40S, as published by the Armory project
forward_us: {1: 73000, 2: 109800, 4: 177500, 8: 316900, 14: 490400, 16: 576300, 20: 719100}
