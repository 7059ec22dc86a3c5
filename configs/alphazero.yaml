# Self-play on Connect Four. Each worker's tree search sends bursts of up to 8 leaves.
model: tower
state_size: 2-6-7
out_features: 7
nlayers: 4
width: 32
worker: ../examples/alphazero.py:play
states_per_request: 8
observers: 4
duration_s: 2
