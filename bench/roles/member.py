"""What agents and observers share: taking calls, probing the clock, and handing over a record."""

import queue
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, ClassVar

from bench.host import machine
from bench.host.clock import Clock, SkewedClock, clock_host
from bench.host.probes import probe
from bench.roles.batch_runner import BatchRunner
from bench.roles.monitor import Monitor
from bench.store import tables

PROBE_TIMEOUT_S = 30


@dataclass(frozen=True)
class Activity:
    """What a process is doing. While this stays the same, it makes no progress."""

    doing: str
    step: int = 0
    for_others: bool = False  # it waits, so the cause of a hang lies elsewhere


class Member:
    """Long calls run on the thread in `work`, in order. Instant ones run on the caller's."""

    INSTANT: ClassVar[set[str]] = {"probe", "stop"}

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future[Any]]]
        self._calls = queue.SimpleQueue()
        self._running: str | None = None
        self._probes, self._rounds = tables.Log(tables.PROBES), 0
        self._ahead_ns = 0
        self._monitor = Monitor(clock)
        self._runner: BatchRunner | None = None
        self._stopping = False

    def submit(self, method: str, args: tuple[Any, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        if method not in self.INSTANT:
            self._calls.put((method, args, future))
        elif isinstance(result := getattr(self, method)(*args), Future):
            return result
        else:
            future.set_result(result)
        return future

    def work(self) -> None:
        """Returns after `collect`. An exception is the process's failure, and answers no call."""
        method = ""
        while method != "collect":
            method, args, future = self._calls.get()
            self._running = method
            result = getattr(self, method)(*args)
            self._running = None
            future.set_result(result)

    def activity(self) -> Activity | None:
        """None while the member waits for a call."""
        doing = {"configure": "setting up", "collect": "handing over its events"}
        running = self._running
        if running is None:
            return None
        return Activity(doing[running]) if running in doing else self._load_activity()

    def probe(self, address: tuple[str, int]) -> None:
        is_first = not self._rounds
        if is_first and isinstance(self._clock, SkewedClock):
            self._clock.restart_drift()
        rows = probe(address, self._clock, PROBE_TIMEOUT_S)
        for row in rows:
            self._probes.add(self._rounds, *row)
        self._rounds += 1
        sent, reference, received = min(rows, key=lambda row: row[2] - row[0])
        self._ahead_ns = (sent + received) // 2 - reference
        if is_first:
            self._monitor.start()
        else:
            self._monitor.stop()

    def stop(self) -> None:
        self._stopping = True

    def collect(self) -> bytes:
        parts = [self._monitor.record(), self._own_record()]
        if self._runner:
            parts.append(self._runner.record())
        meta = {**machine.describe(), "clock_host": clock_host()}
        found = {"probes": self._probes.table()}
        for part in parts:
            meta |= part.meta
            found |= part.tables
        return tables.Record(meta, found).encode()

    def _load_activity(self) -> Activity:
        raise NotImplementedError

    def _own_record(self) -> tables.Record:
        return tables.Record({}, {})
