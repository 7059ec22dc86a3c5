"""From flags and YAML to validated points."""
