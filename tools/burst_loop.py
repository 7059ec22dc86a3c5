"""The least that many small requests can cost: shared slots, and one message for each burst.

    python tools/burst_loop.py [--seconds 3]

Four observers play 64 games each, with 256-byte states and no model. Prints one JSON line.
"""

import argparse
import json
import mmap
import multiprocessing
import select
import socket
import time

import numpy as np

OBSERVERS, GAMES, STATE_BYTES, WARM_UP_S = 4, 64, 256, 0.7
SLOTS = OBSERVERS * GAMES


def serve(socks: list[socket.socket], states: np.ndarray, served: np.ndarray) -> None:
    """A message is a list of slots. Sending it back says that they are answered."""
    by_fd, epoll, batch = {sock.fileno(): sock for sock in socks}, select.epoll(), states.copy()
    for fd in by_fd:
        epoll.register(fd, select.EPOLLIN)
    while True:
        asked = {fd: by_fd[fd].recv(4 * GAMES) for fd, _ in epoll.poll()}
        slots = np.frombuffer(b"".join(asked.values()), np.int32)
        states.take(slots, 0, batch[: len(slots)])
        served[0] += len(slots)
        for fd, message in asked.items():
            by_fd[fd].send(message)


def observe(sock: socket.socket, states: np.ndarray, first_slot: int) -> None:
    state, rows = bytes(STATE_BYTES), [row.data for row in states]
    message = np.arange(first_slot, first_slot + GAMES, dtype=np.int32).tobytes()
    clock = time.perf_counter_ns
    while True:
        stamps: list[int] = []
        for slot in memoryview(message).cast("i"):
            received = clock()
            rows[slot][:] = state
            stamps += slot, received, clock()
        sock.send(message)
        message = sock.recv(4 * GAMES)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3)
    seconds, fork = parser.parse_args().seconds, multiprocessing.get_context("fork")
    states = np.ndarray((SLOTS, STATE_BYTES), np.uint8, mmap.mmap(-1, SLOTS * STATE_BYTES))
    served = np.ndarray(1, np.int64, mmap.mmap(-1, 8))
    ours, theirs = zip(*(socket.socketpair() for _ in range(OBSERVERS)))
    fork.Process(target=serve, args=(ours, states, served), daemon=True).start()
    for number, sock in enumerate(theirs):
        fork.Process(target=observe, args=(sock, states, number * GAMES), daemon=True).start()
    time.sleep(WARM_UP_S)
    count, start_s = int(served[0]), time.perf_counter()
    time.sleep(seconds)
    rate = (int(served[0]) - count) / (time.perf_counter() - start_s)
    print(json.dumps({"requests_per_s": rate}))
    for child in multiprocessing.active_children():
        child.kill()


if __name__ == "__main__":
    main()
