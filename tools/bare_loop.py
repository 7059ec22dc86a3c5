"""Serving loops with no recording and no options: the least that each transport can cost.

    python tools/bare_loop.py rpc|tcp|shm [--observers 8] [--seconds 3]

The work is actorbench's default point. Prints one JSON line.
"""

import argparse
import json
import mmap
import multiprocessing
import os
import selectors
import socket
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

os.environ.update(OMP_NUM_THREADS="1", TP_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")

import numpy as np
import torch
from torch.distributed import rpc

WIDTH, WARM_UP_S, STRAGGLER_S = 2000, 0.7, 0.02


class Policy(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(WIDTH, 10))
        for _ in range(5):
            self.layers.extend([torch.nn.ReLU(), torch.nn.Linear(10, 10)])

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        logits = self.layers(states)
        return torch.rand_like(logits).log_().neg_().log_().sub_(logits).argmin(-1)

    def act(self, states: np.ndarray) -> list[int]:
        with torch.inference_mode():
            return self.forward(torch.from_numpy(states)).tolist()


@dataclass
class Load:
    """A closed loop for each observer, and their pooled latencies."""

    observers: int
    seconds: float
    gate: Any
    results: Any

    @staticmethod
    def of(args: argparse.Namespace, context: Any) -> "Load":
        return Load(args.observers, args.seconds, context.Barrier(args.observers), context.Queue())

    def drive(self, call: Callable[[], object]) -> None:
        self.gate.wait()
        start = time.perf_counter() + WARM_UP_S
        end, latencies = start + self.seconds, []
        while (sent := time.perf_counter()) < end:
            call()
            if sent >= start:
                latencies.append(time.perf_counter() - sent)
        self.results.put(latencies)

    def report(self) -> None:
        each = [self.results.get(timeout=self.seconds + 120) for _ in range(self.observers)]
        latencies = np.concatenate(each)
        print(json.dumps({"requests_per_s": len(latencies) / self.seconds}))


class Gather:
    """RPC's handlers fill the batch, and the last one runs it."""

    def __init__(self, observers: int) -> None:
        self.rows = np.zeros((observers, WIDTH), np.float32)
        self.policy, self.lock, self.opened = Policy(), threading.Lock(), 0.0
        self.waiting: list[torch.futures.Future[int]] = []
        threading.Thread(target=self.serve_stragglers, daemon=True).start()

    def add(self, state: bytes) -> torch.futures.Future[int]:
        future: torch.futures.Future[int] = torch.futures.Future()
        with self.lock:
            if not self.waiting:
                self.opened = time.perf_counter()
            self.rows[len(self.waiting)] = np.frombuffer(state, np.float32)
            self.waiting.append(future)
            if len(self.waiting) == len(self.rows):
                self.serve()
        return future

    def serve(self) -> None:
        for future, action in zip(self.waiting, self.policy.act(self.rows[: len(self.waiting)])):
            future.set_result(action)
        self.waiting = []

    def serve_stragglers(self) -> None:
        while True:
            time.sleep(STRAGGLER_S)
            with self.lock:
                if self.waiting and time.perf_counter() - self.opened > STRAGGLER_S:
                    self.serve()


gather: Gather


@rpc.functions.async_execution
def answer(state: bytes) -> torch.futures.Future[int]:
    return gather.add(state)


def rpc_member(rank: int, store: str, load: Load) -> None:
    global gather
    if rank == 0:
        gather = Gather(load.observers)
    options = rpc.TensorPipeRpcBackendOptions(num_worker_threads=2, init_method=f"file://{store}")
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=load.observers + 1, rpc_backend_options=options)
    if rank:
        state, server = np.random.rand(WIDTH).astype(np.float32), rpc.get_worker_info("w0")
        load.drive(lambda: rpc.rpc_sync(server, answer, (state.tobytes(),)))
    rpc.shutdown()


def socket_server(ends: list[socket.socket], slots: np.ndarray | None) -> None:
    """With `slots`, a state lies in shared memory and one byte announces it."""
    policy, selector = Policy(), selectors.DefaultSelector()
    rows = np.zeros((len(ends), WIDTH), np.float32)
    for index, end in enumerate(ends):
        selector.register(end, selectors.EVENT_READ, (index, end))
    waiting: list[socket.socket] = []
    while True:
        ready = selector.select(STRAGGLER_S)
        for key, _ in ready:
            index, end = key.data
            if slots is None:
                end.recv_into(rows[len(waiting)].data.cast("B"), WIDTH * 4, socket.MSG_WAITALL)
            else:
                end.recv(1)
                rows[len(waiting)] = slots[index]
            waiting.append(end)
        if waiting and (len(waiting) == len(ends) or not ready):
            for end, action in zip(waiting, policy.act(rows[: len(waiting)])):
                end.send(bytes([action]))
            waiting = []


def socket_observer(end: socket.socket, slot: np.ndarray | None, load: Load) -> None:
    state: Any = np.random.rand(WIDTH).astype(np.float32)

    def call() -> None:
        if slot is None:
            end.sendall(state)
        else:
            slot[:] = state
            end.send(b"\0")
        end.recv(1)

    load.drive(call)


def tcp_pair() -> tuple[socket.socket, socket.socket]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = socket.create_connection(listener.getsockname()), listener.accept()[0]
    for end in pair:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return pair


def load_flags(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--observers", type=int, default=8)
    parser.add_argument("--seconds", type=float, default=3)
    return parser


def main() -> None:
    parser = load_flags(__doc__)
    parser.add_argument("transport", choices=["rpc", "tcp", "shm"])
    args, fork = parser.parse_args(), multiprocessing.get_context("fork")
    load, count, is_shared = Load.of(args, fork), args.observers, args.transport == "shm"
    with tempfile.TemporaryDirectory() as folder:
        jobs: list[tuple[Any, ...]]
        if args.transport == "rpc":
            jobs = [(rpc_member, rank, f"{folder}/store", load) for rank in range(count + 1)]
        else:
            slots = np.frombuffer(mmap.mmap(-1, count * WIDTH * 4), np.float32).reshape(count, -1)
            pairs = [socket.socketpair() if is_shared else tcp_pair() for _ in range(count)]
            jobs = [(socket_server, [pair[0] for pair in pairs], slots if is_shared else None)]
            for (_, end), slot in zip(pairs, slots):
                jobs.append((socket_observer, end, slot if is_shared else None, load))
        processes = [fork.Process(target=job[0], args=job[1:], daemon=True) for job in jobs]
        for process in processes:
            process.start()
        try:
            load.report()
        finally:
            for process in processes:
                process.kill()


if __name__ == "__main__":
    main()
