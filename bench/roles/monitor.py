"""Sample a process's CPU time, and its GPU's counters, in the background."""

import contextlib
import threading
import time
from collections.abc import Callable
from pathlib import Path

from bench.host.clock import Clock
from bench.serving.devices import nvml
from bench.store import tables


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
        self._notes: list[str] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._sample, name="monitor", daemon=True)

    def prepare(self, world_size: int, device: str) -> None:
        self._period_s = max(0.1, world_size / 100)  # at most 100 samples a second in all
        if device.startswith("cuda"):
            try:
                self._meter = nvml.open_meter(device)
            except LookupError as error:
                self._notes.append(str(error))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def record(self) -> tables.Record:
        found = {"cpu": self._cpu.table(), "gpu": self._gpu.table()}
        return tables.Record({"notes": self._notes}, found)

    def _sample(self) -> None:
        spinners, is_last = _spinner_clocks(), False
        while True:
            spun_ns = sum(time.clock_gettime_ns(clock) for clock in spinners)
            self._cpu.add(self._clock(), time.process_time_ns() - spun_ns)
            if self._meter:
                self._gpu.add(self._clock(), *self._meter())
            if is_last:
                return
            is_last = self._stopped.wait(self._period_s)
