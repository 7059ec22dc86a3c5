"""The default point in a program of one's own: on our server, or on multiprocessing's queues.

    python tools/own_server.py shm|tcp|serve|queues [--observers 8] [--seconds 3]

Prints one JSON line.
"""

import contextlib
import json
import multiprocessing
import queue
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from bare_loop import STRAGGLER_S, Load, Policy, load_flags

import bench

STATE = np.random.default_rng(0).random((10, 20, 10), np.float32)


def play(infer: Callable[[np.ndarray], object], *, rank: int, seed: int) -> None:
    """For `--worker`. `observe` is this loop with a stopwatch."""
    while True:
        infer(STATE)


def observe(infer: Callable[[np.ndarray], object], load: Load) -> None:
    load.drive(lambda: infer(STATE))


def serve_queues(requests: Any, replies: list[Any]) -> None:
    """As one would first write it: a queue for all requests, and one back to each worker."""
    policy = Policy()
    while True:
        batch = [requests.get()]
        with contextlib.suppress(queue.Empty):
            while len(batch) < len(replies):
                batch.append(requests.get(timeout=STRAGGLER_S))
        states = np.stack([state for _, state in batch]).reshape(len(batch), -1)
        for (index, _), action in zip(batch, policy.act(states)):
            replies[index].put(action)


def queue_client(index: int, requests: Any, replies: Any) -> Callable[[np.ndarray], object]:
    def infer(state: np.ndarray) -> object:
        requests.put((index, state))
        return replies.get()

    return infer


def main() -> None:
    parser = load_flags(__doc__)
    parser.add_argument("kind", choices=["shm", "tcp", "serve", "queues"])
    args, context = parser.parse_args(), multiprocessing.get_context("fork")
    load, count = Load.of(args, context), args.observers
    with contextlib.ExitStack() as stack:
        clients: list[Any]
        if args.kind == "queues":
            requests, replies = context.Queue(), [context.Queue() for _ in range(count)]
            context.Process(target=serve_queues, args=(requests, replies), daemon=True).start()
            clients = [queue_client(index, requests, replies[index]) for index in range(count)]
        elif args.kind == "serve":
            words = "serve", "--json", "--address", "127.0.0.1:0", "--observers", str(count)
            process = subprocess.Popen(
                [sys.executable, "-m", "bench", *words], stdout=subprocess.PIPE
            )
            stack.enter_context(process)
            stack.callback(process.terminate)
            assert process.stdout
            address = json.loads(process.stdout.readline())["address"]
            clients = [bench.connect(address) for _ in range(count)]
        else:
            server = stack.enter_context(bench.Server(observers=count, transport=args.kind))
            clients = [server.client() for _ in range(count)]
        for client in clients:
            context.Process(target=observe, args=(client, load), daemon=True).start()
        load.report()


if __name__ == "__main__":
    main()
