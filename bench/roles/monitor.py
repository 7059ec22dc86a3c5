"""What a process reports of itself: its host, and samples of its CPU time and GPU counters."""

import contextlib
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from msgspec import structs

from bench.devices import nvml
from bench.host import machine
from bench.host.clock import Clock, clock_host
from bench.host.cpu_time import ChildrenTime, idle_ns
from bench.store import tables
from bench.store.headers import ProcessHeader


def describe_process(notes: Sequence[str] = (), never_sent: int = 0) -> ProcessHeader:
    own = structs.asdict(machine.describe())
    return ProcessHeader(**own, clock_host=clock_host(), notes=tuple(notes), never_sent=never_sent)


def _spinner_clocks() -> list[int]:
    """The CPU clocks of TensorPipe's shared-memory threads, which spin whatever the load."""
    clocks = []
    for path in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if path.read_text().startswith("TP_SHM_reactor"):
                clocks.append(~int(path.parent.name) << 3 | 6)  # Linux's id for a thread's clock
    return clocks


class Monitor:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._period_s = clock, 0.1
        self._cpu, self._gpu = tables.Log(tables.CPU), tables.Log(tables.GPU)
        self._meter: Callable[[], tuple[int, int, int]] | None = None
        self.notes: list[str] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="monitor", daemon=True)

    def prepare(self, world_size: int, device: str) -> None:
        self._period_s = max(0.1, world_size / 100)  # at most 100 samples a second in all
        if device.startswith("cuda"):
            try:
                self._meter = nvml.open_meter(str(torch.cuda.get_device_properties(device).uuid))
            except LookupError as error:
                self.notes.append(str(error))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def tables(self) -> tables.Tables:
        return {"cpu": self._cpu.table(), "gpu": self._gpu.table()}

    def _sample(self) -> None:
        spinners, children, is_last = _spinner_clocks(), ChildrenTime(), False
        while True:
            spun_ns = sum(time.clock_gettime_ns(clock) for clock in spinners)
            used_ns = time.process_time_ns() - spun_ns + children.used_ns()
            self._cpu.add(self._clock(), used_ns, spun_ns, idle_ns())
            if self._meter:
                self._gpu.add(self._clock(), *self._meter())
            if is_last:
                return
            is_last = self._stopped.wait(self._period_s)
