"""The stated limits. Input beyond one is refused before it costs memory or time."""

PROCESSES = 512
POINTS = 1_000
REPEATS = 1_000
SLOTS = 65_536  # requests in flight, over all observers
REQUEST_BYTES = 256 << 20
SLOT_BYTES = 8 << 30  # states in flight, over all observers
REQUESTS = 20_000_000  # that --episodes and --steps may ask of one point
RECORDED_REQUESTS = 2 * REQUESTS  # in one repeat, with the warm-up; the load stops there
RATE = 10_000_000
YAML_BYTES = 1 << 20
YAML_DEPTH = 20
YAML_NODES = 100_000  # after aliases are expanded

# TensorPipe's shared-memory wire spins a thread in each process and holds 42 files a peer.
RPC_SHM_PROCESSES = 18

WARMING_S = 5  # for running each batch size once, before a group's load
COMPILING_S = 3600

# A learner's window holds whole steps. It starts once the learner's queue has had time to fill.
FEWEST_STEPS, SETTLING_STEPS = 3, 16
