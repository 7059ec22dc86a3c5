"""bench.Server as training programs use it, each use beside its baseline. For tools/speed.py.

    python tools/server_uses.py idle|league|stacked|jax|faults [--rounds 5] [--seconds 1]

All servers of a use are started first, and then measured in turns. Prints one JSON object: for each
case, its figure in each round.
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

import bench

FORK = multiprocessing.get_context("fork")
STATE, WORKERS, WARM_UP_S = np.ones(4, np.float32), 8, 0.06
Cases = dict[str, Callable[[float], float]]
Step = Callable[[int], object]  # gets its number
servers = contextlib.ExitStack()


def start(model: Any, example: Any = STATE, **settings: Any) -> bench.Server:
    return servers.enter_context(bench.Server(model, example=example, check=False, **settings))


def rate(step_of: Callable[[int], Step], workers: int, seconds: float) -> float:
    """Steps a second of all workers together. `step_of` makes the step of the nth."""
    gate, counts = FORK.Barrier(workers), FORK.SimpleQueue()

    def work(index: int) -> None:
        step, count = step_of(index), 0
        gate.wait()
        start_s = time.monotonic() + WARM_UP_S
        for number in itertools.count():
            step(number)
            if (now_s := time.monotonic()) > start_s + seconds:
                break
            count += now_s > start_s
        counts.put(count)

    processes = [FORK.Process(target=work, args=(index,)) for index in range(workers)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert not process.exitcode, "a worker failed"
    return float(sum(counts.get() for _ in processes)) / seconds


def asking(server: bench.Server, index: int) -> Step:
    infer = server.client()
    return lambda number: infer(STATE)


def five_ms(states: np.ndarray) -> np.ndarray:
    time.sleep(0.005)
    return states


def idle() -> Cases:
    def beside_idle_client(server: bench.Server, seconds: float) -> float:
        other = server.client()
        other(STATE)
        return rate(partial(asking, server), 1, seconds)

    def mean_batch(server: bench.Server, seconds: float) -> float:
        server.add("fresh", five_ms)  # so that its figures are of this round alone
        infer = server.client("fresh")
        rate(lambda index: lambda number: infer(STATE), WORKERS, seconds)
        found = server.stats()["models"]["fresh"]["mean_batch"]
        server.remove("fresh")
        return float(found)

    cases: Cases = {}
    for wait in (10, "auto"):
        server = start(torch.nn.Linear(4, 2), max_wait_ms=wait)
        cases[f"alone, wait {wait}"] = partial(rate, partial(asking, server), 1)
        cases[f"beside an idle client, wait {wait}"] = partial(beside_idle_client, server)
    return cases | {"mean batch of 8 workers on a 5 ms model": partial(mean_batch, server)}


def league() -> Cases:
    """Half of the workers begin with each model."""

    def alternating(server: bench.Server, name: str, index: int) -> Step:
        clients = [server.client(f"{name} {n}") for n in (0, 1)]
        return lambda number: clients[(index + number) % 2](STATE)

    cases: Cases = {}
    for wait in ("auto", 0, 0.1, 0.5, 2):
        server = start(five_ms, max_wait_ms=wait)
        for name, model in (("small", torch.nn.Linear(4, 2)), ("5 ms", five_ms)):
            for n in (0, 1):
                server.add(f"{name} {n}", model)
            step_of = partial(alternating, server, name)
            cases[f"two {name} models, wait {wait}"] = partial(rate, step_of, WORKERS)
    return cases


def stacked() -> Cases:
    """Microseconds a call, for 256 environments with a recurrent state."""

    def model(obs: np.ndarray, h: np.ndarray, c: np.ndarray) -> dict[str, np.ndarray]:
        return {"action": obs[..., 0] > 0, "value": obs[..., 1], "h": h, "c": c}

    def cost_us(call: Callable[[Any], object], seconds: float) -> float:
        return 1e6 / rate(lambda index: lambda number: call(states), 1, seconds)

    sizes = {"obs": 4, "h": 64, "c": 64}
    states = {name: np.zeros((256, size), np.float32) for name, size in sizes.items()}
    cases: Cases = {}
    for transport in ("shm", "tcp"):
        one = {name: array[0] for name, array in states.items()}
        server = start(model, one, states_per_request=256, transport=transport)
        server.add("whole", model, example=states, states_per_request=1)
        cases[f"stacked, {transport}"] = partial(cost_us, server.client().stacked)
        cases[f"as one state, {transport}"] = partial(cost_us, server.client("whole"))
    return cases


def jax_policy(pads: bool) -> Any:
    import jax

    weights = [jax.random.normal(jax.random.key(n), (64, 64)) * 0.1 for n in range(4)]

    @jax.jit
    def policy(weights: Any, x: Any) -> Any:
        for layer in weights:
            x = jax.numpy.tanh(x @ layer)
        return {"logits": x[:, :5], "value": x[:, 5]}

    def padded_by_hand(x: np.ndarray) -> Any:
        size = max(8, 1 << (len(x) - 1).bit_length())
        outputs = policy(weights, np.pad(x, ((0, size - len(x)), (0, 0))))
        return {name: np.asarray(output)[: len(x)] for name, output in outputs.items()}

    return padded_by_hand if pads else partial(policy, weights), np.zeros(64, np.float32)


def jax() -> Cases:
    """Requests of 1 to 16 states from 16 workers."""

    def varying(server: bench.Server, index: int) -> Step:
        infer, rng = server.client(), np.random.default_rng(index)
        return lambda number: infer.stacked(np.zeros((rng.integers(1, 17), 64), np.float32))

    cases: Cases = {}
    for name, by_hand, pad in (("JAX", False, None), ("JAX, padded by hand", True, False)):
        server = start(partial(jax_policy, by_hand), None, states_per_request=16, pad_batches=pad)
        cases[name] = partial(rate, partial(varying, server), 16)
    return cases


def faults() -> Cases:
    class Picky(torch.nn.Linear):
        def forward(self, states: torch.Tensor) -> torch.Tensor:
            return torch.distributions.Categorical(logits=super().forward(states)).logits

    def sometimes_bad(server: bench.Server, share: float, index: int) -> Step:
        infer, bad = server.client(), STATE * np.nan
        choices = np.random.default_rng(index).random(100_000) < share

        def step(number: int) -> None:
            is_bad = choices[number % len(choices)]
            try:
                infer(bad if is_bad else STATE)
            except bench.ModelError:
                assert is_bad
            else:
                assert not is_bad

        return step

    def beside_bad_client(server: bench.Server, seconds: float) -> float:
        step_of = partial(sometimes_bad, server, 1)
        bad = FORK.Process(target=lambda: list(map(step_of(0), itertools.count())))
        bad.start()
        try:
            return rate(partial(sometimes_bad, server, 0), WORKERS, seconds)
        finally:
            bad.kill()
            bad.join()

    cases: Cases = {}
    for transport, overlap in (("shm", False), ("tcp", True)):
        server = start(Picky(4, 2), transport=transport, overlap=overlap)
        for name, share in (("no bad state", 0), ("1 bad in 1,000", 0.001)):
            step_of = partial(sometimes_bad, server, share)
            cases[f"{name}, {transport}"] = partial(rate, step_of, WORKERS)
        cases[f"beside an always bad client, {transport}"] = partial(beside_bad_client, server)
    return cases


def main() -> None:
    uses = {use.__name__: use for use in (idle, league, stacked, jax, faults)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("use", choices=uses)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    with servers:
        cases = uses[args.use]()
        rounds = [[case(args.seconds) for case in cases.values()] for _ in range(args.rounds)]
    print(json.dumps(dict(zip(cases, zip(*rounds)))))


if __name__ == "__main__":
    main()
