# Eight blocking Deep CFR workers, after github.com/sebastianrcnt/coolrl-lost-cities, which
# reports about 3 us of game logic and encoding for each state.
model: ../examples/deep_cfr.py:net
observers: 8
think_ms: 0.003
transport: [local, rpc, shm]
duration_s: 2
