"""The set-ups on which tools/remedies.py tries the advice, and the code that they run."""

import time
from collections.abc import Callable

import numpy as np

# Simulated devices: batch size to microseconds.
CURVES = {
    "flat": "{1: 1000, 1024: 1000}",
    "quick": "{1: 100, 1024: 100}",
    "linear": "{1: 400, 64: 25600}",
    "sloped": "{1: 2000, 256: 27500}",
    "stepped": "{1: 2000, 16: 2200, 17: 6000, 64: 8000}",
    "streaming": "{1: 60, 64: 3840}",
}
_SMALL, _SLEEPS = "--state_size 8 --transport shm", "--think sleep --think_ms"
_LEARNS = "--train_batch 128 --train_ms"
_TOWER = "--model tower --state_size 2-6-7 --width 32 --nlayers 2"
SETUPS = {
    "rpc": "",
    "rpc_no_model": "--model noop --observers 4 --transport rpc_tcp",
    "rpc_thinking": f"--observers 6 --device sim:flat {_SLEEPS} 2",
    "unbatched_device": f"{_SMALL} --device sim:flat --batch False",
    "unbatched_agent": "--state_size 8 --transport tcp --model noop --in_flight 16 --batch False",
    "unbatched_tower": f"{_TOWER} --transport shm --batch False",
    "small_limit": f"{_SMALL} --device sim:flat --observers 4 --in_flight 8 --max_batch 4",
    "past_a_step": f"{_SMALL} --device sim:stepped --observers 2 --in_flight 10",
    "full_device": f"{_SMALL} --device sim:linear",
    "no_wait": f"{_SMALL} --device sim:flat --observers 4 --max_wait_ms 0",
    "taking_turns": f"{_SMALL} --device sim:linear {_SLEEPS} 3",
    "games": f"{_SMALL} --device sim:streaming --observers 1 --in_flight 32 --think_ms 0.06",
    "taking_turns_tower": f"{_TOWER} --transport shm --observers 1 --in_flight 16 --think_ms 0.15",
    "frames": "--transport tcp --state_size 4-84-84 --device sim:streaming --in_flight 4",
    "frames_on_cpu": "--transport tcp --state_size 4-84-84 --width 64 --nlayers 1 --observers 1 "
    "--in_flight 128",
    "resets": f"{_SMALL} --device sim:quick --observers 4 --worker {__file__}:resetting",
    "one_slow": f"{_SMALL} --device sim:quick --observers 4 --worker {__file__}:one_is_slow",
    "uneven": f"{_SMALL} --device sim:flat --worker {__file__}:uneven",
    "few_sleepers": f"{_SMALL} --device sim:quick --observers 3 {_SLEEPS} 5",
    "full_cores": f"{_SMALL} --device sim:quick --think_ms 2",
    "light_load": f"{_SMALL} --device sim:flat --observers 2 --rate 500",
    "light_load_rpc": "--state_size 8 --device sim:quick --observers 2 --rate 500 --max_wait_ms 0",
    "keeps_up": f"{_SMALL} --device sim:sloped --observers 2 --rate 2000 --max_wait_ms 0",
    "overloaded": f"{_SMALL} --device sim:flat --observers 2 --rate 4000 --max_batch 2",
    "hopeless": f"{_SMALL} --device sim:linear --observers 2 --in_flight 8 --rate 4000",
    "local_model": "--transport local --observers 2 --state_size 365 --width 256",
    "local_thinking": f"--transport local --observers 2 --state_size 8 {_SLEEPS} 3",
    "idle_worker": f"{_SMALL} --device sim:quick --observers 4 --worker {__file__}:one_is_idle",
    "idle_workers": f"{_SMALL} --device sim:flat --worker {__file__}:most_are_idle",
    "slow_learner": f"{_SMALL} --device sim:flat {_LEARNS} 0.6",
    "fast_learner": f"{_SMALL} --device sim:flat --batch False {_LEARNS} 0.05",
    "learner_in_turns": f"{_SMALL} --device sim:flat --train_queue 0 {_LEARNS} 0.15",
    "local_learner": f"--transport local --state_size 8 {_SLEEPS} 1 {_LEARNS} 0.6",
    "real_learner": "--transport rpc --state_size 64 --width 128 --train_batch 256",
    "two_threads": "--transport local --observers 2 --threads 2 --width 512 --in_flight 8",
    "threads": "--transport local --observers 2 --threads 4 --width 512 --in_flight 8",
}
_GPU, _BIG_TOWER = "--device cuda --transport shm", "--model tower --state_size 2-19-19 --width 128"
ON_A_GPU = {
    "gpu_rpc": "--device cuda",
    "gpu_mlp": f"{_GPU} --state_size 365 --width 512 --nlayers 2",
    "gpu_small_tower": f"{_GPU} {_TOWER} {_SLEEPS} 1",
    "gpu_full": f"{_GPU} {_BIG_TOWER} --in_flight 64",
    "gpu_taking_turns": f"{_GPU} {_BIG_TOWER} --in_flight 64 --think_ms 0.1",
    "gpu_frames": f"{_GPU} --state_size 4-84-84 --width 512 --in_flight 16",
    "gpu_open_loop": f"{_GPU} {_TOWER} --observers 2 --rate 2000 --max_wait_ms 0",
}
Infer = Callable[[np.ndarray], object]
_STATE = np.zeros(8, np.float32)


def resetting(infer: Infer, *, rank: int, seed: int) -> None:
    time.sleep(0.03)
    for _ in range(np.random.default_rng(seed).integers(30, 90)):
        infer(_STATE)


def one_is_slow(infer: Infer, *, rank: int, seed: int) -> None:
    while True:
        time.sleep(0.006 if rank == 2 else 0.0005)
        infer(_STATE)


def one_is_idle(infer: Infer, *, rank: int, seed: int) -> None:
    while True:
        time.sleep(0.025 if rank == 2 else 0)
        infer(_STATE)


def most_are_idle(infer: Infer, *, rank: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    while True:
        time.sleep(rng.exponential(0.2) if rank > 3 else 0)
        infer(_STATE)


def uneven(infer: Infer, *, rank: int, seed: int) -> None:
    rng = np.random.default_rng(seed)
    while True:
        time.sleep(rng.exponential(0.003))
        infer(_STATE)
