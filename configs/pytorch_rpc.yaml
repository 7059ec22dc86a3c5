# The sweep of PyTorch's RPC RL benchmark: more observers, with and without batching.
world_size: [4, 10, 18]
batch: [True, False]
state_size: 10-20-10
nlayers: 5
out_features: 10
