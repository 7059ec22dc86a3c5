"""A plain multiprocessing self-play program with its own server, and seven lines of recording.

python examples/recorded_self_play.py tl && actorbench report tl
"""

import multiprocessing
import queue
import sys
from typing import Any

import numpy as np

from bench import timeline

WORKERS, MOVES, WIDTH, TRAIN_EVERY = 4, 500, 256, 100


def worker(index: int, requests: Any, replies: Any, folder: str) -> None:
    timeline.start(f"worker{index}", folder=folder)
    state = np.random.default_rng(index).random(WIDTH, np.float32)
    for _ in range(MOVES):
        with timeline.request(index):
            requests.put((index, state))
            action = replies.get()
        state = np.roll(state, action + 1)
    requests.put((index, None))


def serve(requests: Any, replies: list[Any]) -> None:
    weights = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 16
    playing, batches = WORKERS, 0
    while playing:
        states: dict[int, np.ndarray] = {}
        while len(states) < playing:
            try:
                index, state = requests.get(timeout=0.002 if states else 30)
            except queue.Empty:
                break
            if state is None:
                playing -= 1
            else:
                timeline.received(index)
                states[index] = state
        if states:
            with timeline.batch(states, device="cpu"):
                actions = (np.tanh(np.stack(list(states.values())) @ weights) @ weights).argmax(1)
            for index, action in zip(states, actions):
                replies[index].put(action)
            batches += 1
            if batches % TRAIN_EVERY == 0:
                train(weights)


@timeline.span("train")
def train(weights: np.ndarray) -> None:
    """Stands in for learning, and holds up the serving as learning does."""
    for _ in range(100):
        weights -= 1e-4 * np.tanh(weights @ weights)


def main(folder: str) -> None:
    context = multiprocessing.get_context("spawn")
    requests, replies = context.Queue(), [context.Queue() for _ in range(WORKERS)]
    workers = [
        context.Process(target=worker, args=(index, requests, replies[index], folder))
        for index in range(WORKERS)
    ]
    timeline.start("server", folder=folder)
    for process in workers:
        process.start()
    serve(requests, replies)
    for process in workers:
        process.join()


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "timeline")
