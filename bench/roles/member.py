"""What agents and observers share: taking calls, probing the clock, and handing over stamps."""

import queue
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import numpy as np

from bench.engine.activity import Activity, SetUp
from bench.engine.model_runner import ModelRunner
from bench.host.clock import Clock, SkewedClock
from bench.host.probes import probe, tightest
from bench.roles.job import Collected
from bench.roles.monitor import Monitor, describe_process
from bench.store import tables

PROBE_TIMEOUT_S = 30
ROWS_AT_ONCE = 100_000
_NOTHING = nullcontext()


class Member:
    """The coordinator calls a member's methods by name, through `submit`.

    Most run in order, on the thread that is in `work`. Those in `INSTANT` run at once on the
    caller's thread, so that they can reach a member that is busy with its load.
    """

    INSTANT: ClassVar[set[str]] = {"probe", "stop", "rows_from"}

    def __init__(self, clock: Clock, set_up: SetUp) -> None:
        self._clock, self._set_up = clock, set_up
        self._calls: queue.SimpleQueue[tuple[str, tuple[Any, ...], Future[Any]]]
        self._calls = queue.SimpleQueue()
        self._running: str | None = None
        self._probes, self._rounds = tables.Log(tables.PROBES), 0
        self._ahead_ns = 0
        self._monitor = Monitor(clock)
        self._model: ModelRunner | None = None
        self._never_sent = 0
        self._collected: tables.Tables = {}

    def submit(self, method: str, args: tuple[Any, ...]) -> Future[Any]:
        future: Future[Any] = Future()
        if method not in self.INSTANT:
            self._calls.put((method, args, future))
        elif isinstance(result := getattr(self, method)(*args), Future):
            return result
        else:
            future.set_result(result)
        return future

    def work(self, while_configuring: AbstractContextManager[None] = _NOTHING) -> None:
        """Returns after `collect`. An exception is the process's failure, and answers no call."""
        method = ""
        while method != "collect":
            method, args, future = self._calls.get()
            self._running = method
            with while_configuring if method == "configure" else _NOTHING:
                result = getattr(self, method)(*args)
            self._running = None
            future.set_result(result)

    def activity(self) -> Activity | None:
        """None while the member waits for a call."""
        running = self._running
        if running is None:
            return None
        if running == "configure":
            return self._set_up.activity
        if running == "collect":
            return Activity("handing over its events", self._set_up.activity.step)
        return self._load_activity()

    def probe(self, address: tuple[str, int]) -> None:
        is_first = not self._rounds
        if is_first and isinstance(self._clock, SkewedClock):
            self._clock.restart_drift()
        rows = probe(address, self._clock, PROBE_TIMEOUT_S)
        for row in rows:
            self._probes.add(self._rounds, *row)
        self._rounds += 1
        sent, reference, received = tightest(rows)
        self._ahead_ns = (sent + received) // 2 - reference
        if is_first:
            self._monitor.start()
        else:
            self._monitor.stop()

    def stop(self) -> None:
        """End the load."""
        raise NotImplementedError

    def collect(self) -> Collected:
        found = {"probes": self._probes.table(), **self._monitor.tables(), **self._own_tables()}
        header = describe_process(self._monitor.notes, self._never_sent)
        if self._model:
            header, model_tables = self._model.finish(header)
            found |= model_tables
        self._collected, lengths = found, {kind: len(table) for kind, table in found.items()}
        return Collected(header, {kind: self.rows_from(kind, 0) for kind in lengths}, lengths)

    def rows_from(self, kind: str, first: int) -> np.ndarray:
        """The next part of a collected table. The last part frees the table."""
        table = self._collected[kind]
        if first + ROWS_AT_ONCE >= len(table):
            del self._collected[kind]
        return table[first : first + ROWS_AT_ONCE]

    def _load_activity(self) -> Activity:
        raise NotImplementedError

    def _own_tables(self) -> tables.Tables:
        return {}
