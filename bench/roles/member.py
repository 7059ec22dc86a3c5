"""What agents, observers and the learner share: probing the clock, and handing over stamps."""

from typing import ClassVar

from bench.engine.activity import Activity, SetUp
from bench.engine.model_runner import ModelRunner
from bench.engine.staging import WeightFacts
from bench.host.clock import Clock, SkewedClock
from bench.host.probes import probe, tightest
from bench.learner.updates import Updates
from bench.roles.callee import Callee
from bench.roles.job import Collected
from bench.roles.monitor import Monitor, describe_process
from bench.store import tables
from bench.store.headers import ProcessHeader
from bench.wire.handshake import Address

PROBE_TIMEOUT_S = 30
ROWS_AT_ONCE = 100_000


class Member(Callee):
    INSTANT: ClassVar[set[str]] = {"probe", "stop", "rows_from", "weight_facts", "join_learner"}

    def __init__(self, clock: Clock, set_up: SetUp) -> None:
        super().__init__()
        self._clock, self._set_up = clock, set_up
        self._probes, self._rounds = tables.Log(tables.PROBES), 0
        self._ahead_ns = 0
        self._monitor = Monitor(clock)
        self._model: ModelRunner | None = None
        self._updates: Updates | None = None  # of that model, if there is a learner
        self._never_sent = 0
        self._collected: tables.Tables = {}

    def activity(self) -> Activity | None:
        """None while the member waits for a call."""
        running = self._running
        if running is None:
            return None
        if running in self.SETTING_UP:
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

    def weight_facts(self) -> WeightFacts:
        """What the learner's weights must be like, for this member's model."""
        assert self._updates
        return self._updates.facts

    def join_learner(self, address: Address, index: int) -> None:
        raise NotImplementedError

    def stop(self) -> None:
        """End the load."""
        raise NotImplementedError

    def collect(self) -> Collected:
        found = {"probes": self._probes.table(), **self._monitor.tables(), **self._own_tables()}
        notes = self._monitor.notes
        if self._updates:
            found["updates"], notes = self._updates.log.table(), notes + self._updates.notes
        header = self._with_own_facts(describe_process(notes, self._never_sent))
        if self._model:
            header, model_tables = self._model.finish(header)
            found |= model_tables
        self._collected, lengths = found, {kind: len(table) for kind, table in found.items()}
        return Collected(header, {kind: self.rows_from(kind, 0) for kind in lengths}, lengths)

    def rows_from(self, kind: str, first: int) -> bytes:
        """The next part of a collected table. The last part frees the table."""
        table = self._collected[kind]
        if first + ROWS_AT_ONCE >= len(table):
            del self._collected[kind]
        return table[first : first + ROWS_AT_ONCE].tobytes()

    def _load_activity(self) -> Activity | None:
        raise NotImplementedError

    def _with_own_facts(self, header: ProcessHeader) -> ProcessHeader:
        return header

    def _own_tables(self) -> tables.Tables:
        return {}
