"""Models and workers as users write them, sound and faulty."""

import itertools
import os
import sys
import time

import numpy as np
import torch

import bench


class Module(torch.nn.Module):
    def __init__(self, forward):
        super().__init__()
        self.forward = forward


def echo(size=3, sleep_ms=0):
    """Every part of the answer encodes the state, in mixed dtypes."""

    def forward(tag, pixels, flag):
        time.sleep(sleep_ms / 1000)
        return {"tag": tag + 1, "pixels": pixels.flip(1), "half": flag.to(torch.float16) / 2}

    example = {"tag": np.int64(0), "pixels": np.zeros(size, np.uint8), "flag": np.bool_(False)}
    return Module(forward), example


def check_echo(infer, *, rank, seed, size=3):
    """Bursts of every size; earlier replies must stay as they were."""
    rng, kept = np.random.default_rng(seed), []
    for _ in range(5):
        states = [
            {
                "tag": rank * 10**12 + int(rng.integers(10**9)),
                "pixels": rng.integers(256, size=size, dtype=np.uint8),
                "flag": bool(rng.integers(2)),
            }
            for _ in range(rng.integers(1, infer.max_states + 1))
        ]
        kept += zip(states, infer.many(states), strict=True)
        for state, reply in kept:
            assert reply["tag"] == state["tag"] + 1 and reply["half"] == state["flag"] / 2
            assert np.array_equal(reply["pixels"], state["pixels"][::-1])


def check_large_echo(infer, *, rank, seed):
    check_echo(infer, rank=rank, seed=seed, size=300_000)


def counting():
    """Answers with the action that the `Counting` environment demands."""
    return Module(lambda states: states[:, 0].long() % 1000)


def make_counting():
    import gymnasium

    class Counting(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 1e6, (1,), np.float32)
        action_space = gymnasium.spaces.Discrete(1000)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.value = int(self.np_random.integers(10**5))
            return np.array([self.value], np.float32), {}

        def step(self, action):
            assert action == self.value % 1000, "another game's answer"
            self.value += 1
            return np.array([self.value], np.float32), 0, self.value % 7 == 0, False, {}

    return Counting()


def faulty(fault, at=50):
    calls = itertools.count(1)

    def forward(states):
        if next(calls) >= at:
            if fault == "raise":
                raise ValueError("the user's own bug")
            if fault == "memory":
                torch.empty(1 << 55)
            if fault == "hang":
                time.sleep(1000)
            if fault == "lock":
                sum(itertools.repeat(0))  # C code that never lets another thread run
            if fault == "exit":
                sys.exit(3)
        return states.flatten(1)[:, 0]

    return Module(forward)


def burning(ms):
    """Costs that much CPU time a call, whatever the batch."""

    def forward(states):
        until = time.thread_time() + ms / 1000
        while time.thread_time() < until:
            pass
        return states.flatten(1)[:, 0]

    return Module(forward)


def small_memory(most):
    def forward(states):
        if len(states) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return states.flatten(1).sum(1)

    return Module(forward)


def squeezing():
    return Module(lambda states: states.flatten(1)[:, :3].squeeze())


def reshaping_in_place():
    return Module(lambda states: states.unsqueeze_(1).sum(-1))


def dropout():
    return torch.nn.Dropout(0.9)


def silent_worker(infer, *, rank, seed):
    pass


def misshapen_worker(infer, *, rank, seed):
    infer(np.zeros((3, 4), np.float32))


def chatty_worker(infer, *, rank, seed):
    print("a worker's own line")
    time.sleep(0.002)
    infer(np.zeros((10, 20, 10)))


def slow_starter(infer, *, rank, seed):
    time.sleep(rank / 4)
    while True:
        chatty_worker(infer, rank=rank, seed=seed)


def quitting_worker(infer, *, rank, seed):
    raise bench.Stop


SIZES_SEEN = []


def noting_sizes(first_call_s=0, most=None):
    def forward(states):
        if most and len(states) > most:
            raise RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate")
        if len(states) not in SIZES_SEEN:
            time.sleep(first_call_s)
        SIZES_SEEN.append(len(states))
        return states.flatten(1)[:, 0]

    return Module(forward)


def noting_autocast(makes_float32):
    class Net(torch.nn.Linear):
        def forward(self, states):
            answer = super().forward(states.float() if makes_float32 else states)
            return answer, torch.full((len(states),), torch.is_autocast_enabled("cpu"))

    return Net(4, 2), np.zeros(4, np.float32)


def two_inputs(seed=None):
    """With `seed` None, every process gets other weights."""

    class Net(torch.nn.Linear):
        def forward(self, board, legal):
            logits = super().forward(board).masked_fill(~legal, float("-inf"))
            return {"logits": logits, "action": logits.argmax(1)}

    torch.manual_seed(os.getpid() if seed is None else seed)
    return Net(4, 3), {"board": np.zeros(4, np.float32), "legal": np.array([True, False, True])}


def branching():
    def forward(states):
        if states.sum() > 0:
            return states + 1
        return states

    return Module(forward), np.zeros(4, np.float32)


def every_tenth_is_slow():
    calls = itertools.count()

    def forward(states):
        if next(calls) % 10 == 9:
            time.sleep(0.003)
        return states.flatten(1)[:, 0]

    return Module(forward)


def stepping():
    def forward(states):
        time.sleep(0.02 if len(states) <= 44 else 0.03)
        return states.flatten(1)[:, 0]

    return Module(forward)
