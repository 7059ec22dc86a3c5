"""Run a batch on the CPU."""

import torch

from bench.host.clock import Clock
from bench.host.machine import cpu_name
from bench.serving.devices.protocol import BufferPair, Model
from bench.serving.devices.rows import Rows, bytes_of


class CpuDevice:
    name = "cpu"

    def __init__(self, model: Model, capacity: int, clock: Clock) -> None:
        self.description, self.signature = cpu_name(), model.signature
        self._call, self._clock = model.call, clock
        self._states = Rows(model.signature.state, capacity, torch.device("cpu"))
        self._replies = Rows(model.signature.reply, capacity, torch.device("cpu"))
        self.buffers = [BufferPair(bytes_of(self._states.raw), bytes_of(self._replies.raw))]

    def submit(self, buffer: int, count: int) -> tuple[int, int]:
        states = self._states.read(count)
        start_ns = self._clock()
        replies = self._call(states)
        end_ns = self._clock()
        self._replies.write(count, replies)
        return start_ns, end_ns

    def ready(self, ticket: tuple[int, int]) -> bool:
        return True

    def wait(self, ticket: tuple[int, int]) -> tuple[int, int]:
        return ticket

    def close(self) -> None:
        pass

    def padded(self, count: int) -> int:
        return count

    def run_back_to_back(self, count: int, calls: int) -> None:
        states = self._states.read(count)
        for _ in range(calls):
            self._call(states)
