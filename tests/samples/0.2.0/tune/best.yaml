# The budget of p95 50.0 ms is kept, in 2 of 2 fresh repeats: 577 states/s at a p95 of 7.22 ms, for
# 4 emulated worker(s). That is the starting setting: no other did better. Simulated device: flat.
# The 4 workers are emulated: a few processes send their requests, and thinking is a timer. That
# leaves out the cores and memory that real workers need, the agent's cost of waking each one, and
# pauses that they make together.
observers: 1
agents: 1
transport: shm
batch: true
max_wait_ms: 10.0
overlap: false
model: noop
state_size: '4'
state_dtype: float32
nlayers: 5
out_features: 10
width: 10
device: sim:gpu.yaml
precision: fp32
compile: none
cuda_graphs: false
threads: 1
think_ms: 2.0
think: parallel
in_flight: 4
states_per_request: 1
arrivals: poisson
duration_s: 0.1
warmup_s: 0.0
seed: 0
