"""Run batches on the CPU: in the caller's thread, or for overlap in a thread of their own."""

import os
import queue
import threading
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from bench.devices.protocol import MODEL_THREAD, BufferPair, Device, Model, T
from bench.devices.rows import RecordTensor, bytes_of
from bench.host.clock import Clock
from bench.host.machine import cpu_name

Stamps = tuple[int, int]
_CPU = torch.device("cpu")
_FOREVER_NS = 1 << 62


class CpuDevice(Device):
    """`submit` runs the batch, so its ticket is already the stamps."""

    name = "cpu"

    def __init__(self, model: Model, capacity: int, clock: Clock, pairs: int = 1) -> None:
        self.description, self.signature = cpu_name(), model.signature
        self.on_ready = lambda: None
        self._call, self._clock = model.call, clock
        self._states = [
            RecordTensor.allocate(self.signature.state, capacity, _CPU) for _ in range(pairs)
        ]
        self._replies = [
            RecordTensor.allocate(self.signature.reply, capacity, _CPU) for _ in range(pairs)
        ]
        self.buffers = [
            BufferPair(bytes_of(states.raw), bytes_of(replies.raw))
            for states, replies in zip(self._states, self._replies)
        ]

    def adopt(self, states: np.ndarray) -> bool:
        with torch.inference_mode():  # like the buffers, or a compiled model would compile again
            self._adopted = RecordTensor(self.signature.state, torch.from_numpy(states))
        return True

    def submit(self, buffer: int, count: int, in_place_at: int | None = None) -> Any:
        if in_place_at is None:
            states = self._states[buffer].read(count)
        else:
            states = self._adopted.read(count, in_place_at)
        start_ns = self._clock()
        replies = self._call(states)
        end_ns = self._clock()
        self._replies[buffer].write(count, replies)
        return start_ns, end_ns

    def ready(self, ticket: Any) -> bool:
        return True

    def patience_ns(self, ticket: Any) -> int:
        return _FOREVER_NS

    def wait(self, ticket: Stamps) -> Stamps:
        return ticket

    def run_back_to_back(self, count: int, calls: int) -> None:
        states = self._states[0].read(count)
        for _ in range(calls):
            self._call(states)


class ThreadedCpuDevice(CpuDevice):
    """Torch releases Python's lock inside each operator, and then the caller can work.

    A ticket is a queue, into which the thread puts the outcome of that batch.
    """

    def __init__(self, model: Model, capacity: int, clock: Clock) -> None:
        super().__init__(model, capacity, clock, pairs=2)
        self._jobs = _model_thread(os.getpid())

    def submit(self, buffer: int, count: int, in_place_at: int | None = None) -> Any:
        return self._enqueue(partial(super().submit, buffer, count, in_place_at))

    def ready(self, ticket: Any) -> bool:
        return not ticket.empty()

    def wait(self, ticket: Any) -> Any:
        result, error = ticket.get()
        if error:
            raise error
        return result

    def in_model_thread(self, work: Callable[[], T]) -> T:
        result: T = self.wait(self._enqueue(work))
        return result

    def _enqueue(self, work: Callable[[], object]) -> Any:
        outcome: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._jobs.put(partial(self._do, work, outcome))
        return outcome

    def _do(self, work: Callable[[], object], outcome: "queue.SimpleQueue[Any]") -> None:
        try:
            outcome.put((work(), None))
        except BaseException as error:
            outcome.put((None, error))
        self.on_ready()


@cache
def _model_thread(pid: int) -> "queue.SimpleQueue[Callable[[], None]]":
    """The jobs of a process's one thread for models. Its models take turns, as on a GPU."""
    jobs: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()

    @torch.inference_mode()
    def work() -> None:
        while True:
            jobs.get()()

    threading.Thread(target=work, name=MODEL_THREAD, daemon=True).start()
    return jobs
