"""Does `--train_batch` predict a real asynchronous training program? Run both, in turns.

    python tools/training_loop.py [--workers 1,4] [--rounds 3] [--seconds 4]

The program is actor-critic on CartPole, in the manner of IMPALA. Workers put rollouts on a bounded
queue, and a learner trains on them. Each worker has its own copy of the network, which it refreshes
from shared memory; or else they share a `bench.Server`. The program counts its own rate and lag.
"""

import argparse
import contextlib
import io
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from tabulate import tabulate
from torch import nn

import bench

GAMES, BATCH, WIDTH = 4, 512, 512  # games a worker, states a step, and hidden units
QUEUED_BATCHES, WARM_UP_S = 2, 1
RATE_WITHIN, LAG_WITHIN = 0.2, 1
Policy = Callable[[np.ndarray], tuple[np.ndarray, int]]  # to the actions, and the weights' version
processes = multiprocessing.get_context("fork")


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        layers = [nn.Linear(4, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
        self.trunk = nn.Sequential(*layers, nn.Linear(WIDTH, WIDTH), nn.ReLU())
        self.policy, self.value = nn.Linear(WIDTH, 2), nn.Linear(WIDTH, 1)

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        hidden = self.trunk(states)
        self.value(hidden)
        return torch.multinomial(self.policy(hidden).softmax(1), 1)[:, 0]


def make() -> tuple[Net, np.ndarray]:
    return Net(), np.zeros(4, np.float32)


def play(begin_rollout: Callable[[], object], policy: Policy, rollouts: Any, steps: int) -> None:
    env = gymnasium.make_vec("CartPole-v1", GAMES, vectorization_mode="sync")
    states, _ = env.reset()
    while True:
        begin_rollout()
        rollout = []
        for _ in range(steps):
            actions, version = policy(states)
            following, _, has_fallen, _, _ = env.step(actions)
            rollout.append((states, actions, has_fallen, np.full(GAMES, version)))
            states = following
        rollouts.put([np.concatenate(column) for column in zip(*rollout)])


def play_with_own_copy(shared: Net, published: Any, rollouts: Any, steps: int) -> None:
    net, version = Net(), -1

    def refresh() -> None:
        nonlocal version
        if published.value != version:
            version = published.value
            net.load_state_dict(shared.state_dict())

    with torch.inference_mode():
        play(refresh, lambda s: (net(torch.from_numpy(s)).numpy(), version), rollouts, steps)


def play_with_server(infer: Any, rollouts: Any, steps: int) -> None:
    play(lambda: None, lambda states: (infer.stacked(states), infer.version), rollouts, steps)


def learn(
    net: Net, publish: Callable[[], object], rollouts: Any, workers: int, seconds: float
) -> tuple[float, float]:
    """Returns the states trained on a second, and the mean lag."""
    optimizer, ends, lags = torch.optim.Adam(net.parameters(), 1e-4), list[float](), []
    start = time.monotonic() + WARM_UP_S
    while time.monotonic() < start + seconds:
        batch = zip(*(rollouts.get() for _ in range(workers)))
        states, actions, has_fallen, versions = (torch.from_numpy(np.concatenate(c)) for c in batch)
        hidden = net.trunk(states)
        advantage = -has_fallen.float() - net.value(hidden)[:, 0]
        chosen = net.policy(hidden).log_softmax(1).gather(1, actions[:, None])[:, 0]
        optimizer.zero_grad()
        (advantage.square() - advantage.detach() * chosen).mean().backward()
        optimizer.step()
        publish()
        lags.append(len(ends) - versions.float().mean().item())
        ends.append(time.monotonic())
    first = next(step for step, end in enumerate(ends) if end >= start)
    rate = (len(ends) - 1 - first) * BATCH / (ends[-1] - ends[first])
    return rate, statistics.fmean(lags[first + 1 :])


def run_program(workers: int, is_served: bool, seconds: float) -> tuple[float, float]:
    # A blocked worker holds a finished rollout too, and all of them together hold a batch.
    rollouts, steps = processes.Queue((QUEUED_BATCHES - 1) * workers), BATCH // workers // GAMES
    net, shared, published = Net(), Net().share_memory(), processes.RawValue("q")

    def copy_weights() -> None:
        shared.load_state_dict(net.state_dict())
        published.value += 1

    with contextlib.ExitStack() as stack:
        target: Callable[..., None] = play_with_own_copy
        args: tuple[Any, ...] = (shared, published)
        publish: Callable[[], object] = copy_weights
        if is_served:
            server = bench.Server(
                net, example=make()[1], observers=workers, states_per_request=GAMES
            )
            stack.enter_context(server)
            target, args, publish = play_with_server, (server.client(),), lambda: server.update(net)
        for _ in range(workers):
            worker = processes.Process(target=target, args=(*args, rollouts, steps), daemon=True)
            worker.start()
            stack.callback(worker.kill)
        return learn(net, publish, rollouts, workers, seconds)


def run_benchmark(workers: int, is_served: bool, seconds: float) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        report = bench.run(
            model=f"{__file__}:make",
            env="CartPole-v1",
            transport="shm" if is_served else "local",
            max_wait_ms="auto",
            observers=workers,
            states_per_request=GAMES,
            train_batch=BATCH,
            train_queue=QUEUED_BATCHES,
            warmup_s=WARM_UP_S,
            duration_s=seconds,
            run_dir=f"{folder}/run",
        )
    learner = report["benchmark_results"][0]["learner"]
    return learner["trained_per_s"], learner["lag"]["mean"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", default="1,4", help="each must divide 128")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4)
    args, rows, misses = parser.parse_args(), [], 0
    torch.set_num_threads(1)
    for is_served in (False, True):
        for workers in map(int, args.workers.split(",")):
            case = workers, is_served, args.seconds
            rounds = [(*run_program(*case), *run_benchmark(*case)) for _ in range(args.rounds)]
            real, real_lag, _, lag = map(statistics.median, zip(*rounds))
            ratio = statistics.median(ours / theirs for theirs, _, ours, _ in rounds)
            is_met = abs(ratio - 1) <= RATE_WITHIN and abs(lag - real_lag) <= LAG_WITHIN
            misses += not is_met
            where, outcome = (
                "a server" if is_served else "each worker",
                "met" if is_met else "MISSED",
            )
            rows.append([where, workers, round(real), ratio, real_lag, lag, outcome])
    headers = ["model in", "workers", "trained/s", "benchmark / that", "lag", "benchmark's lag", ""]
    print(tabulate(rows, headers, floatfmt=".2f"))
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
