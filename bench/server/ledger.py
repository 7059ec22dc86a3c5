"""What a server's agent has done: the figures of `stats`, and with `record=` the recording."""

import itertools
import threading
from collections import deque
from typing import TypeVar

import numpy as np

from bench.client.greeting import DEFAULT_MODEL, Greeting
from bench.engine.log import BatchLog
from bench.engine.stats import Recent
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.server.calls import AgentFigures
from bench.store import tables
from bench.store.chunks import RecordedSettings, ServedClient
from bench.store.server_recording import AgentRecorder, RecordingSettings, Stamps

T = TypeVar("T")
_NEW_NS = 2_000_000_000  # for how long a client counts as new


class Ledger:
    """The `note_` methods take no lock, so that the loop never waits for the others."""

    def __init__(self, log: BatchLog, record: RecordingSettings | None, clock: Clock) -> None:
        self._log, self._record, self._clock = log, record, clock
        self._lock = threading.Lock()
        self._recorder: AgentRecorder | None = None
        self._client_stamps = tables.Log(tables.CLIENT_STAMPS)
        self._connections = itertools.count(1)
        # A model or a client stays in these until its last stamps have been saved.
        self._names: dict[int, str] = {}
        self._clients: dict[int, ServedClient] = {}
        self._removed: deque[int] = deque()
        self._left: deque[int] = deque()
        self._joined_ns: dict[int, int] = {}  # by connection, while it lasts
        self._updates: deque[tuple[str, int, int, int]] = deque()
        self._whole, self._by_model = Recent(), dict[int, Recent]()
        self._unsaved: list[tables.Tables] = []

    def note_model(
        self, number: int, name: str, spec: EngineSpec, device: str, batch_limit: int
    ) -> tables.Log | None:
        """Returns the log for its clients' own stamps, if they are recorded."""
        self._names[number], self._by_model[number] = name, Recent(number)
        if self._record and not self._recorder:
            settings = RecordedSettings(
                transport=spec.server.transport,
                batch=spec.server.batch,
                max_batch=batch_limit,
                max_wait_ms=spec.server.max_wait_ms,
                overlap=spec.server.overlap,
                states_per_request=spec.most_states,
            )
            self._recorder = AgentRecorder(self._record, settings, device)
        return self._client_stamps if self._record else None

    def note_removal(self, number: int) -> None:
        for client in self._clients.copy().values():
            if client.model == number:
                self.note_leave(client.connection)
        self._removed.append(number)

    def note_join(self, model: int, slot: int, who: Greeting) -> int:
        """Returns the connection's number."""
        number = next(self._connections)
        self._clients[number] = ServedClient(number, model, slot, who.host, who.clock_host, who.pid)
        self._joined_ns[number] = self._clock()
        return number

    def note_leave(self, connection: int) -> None:
        if self._joined_ns.pop(connection, None) is not None:
            self._left.append(connection)

    def note_update(self, name: str, version: int, start_ns: int) -> None:
        self._updates.append((name, version, start_ns, self._clock()))

    def figures(self, models: dict[int, dict[str, int]]) -> AgentFigures:
        """`models` has the present `clients`, `waiting` and `version` of each, by its number."""
        with self._lock:
            now_ns = self._take_log()
            own = {
                self._names[number]: self._by_model[number].figures(now_ns, **now)
                for number, now in models.items()
                if number in self._names
            }
            whole = self._whole.figures(
                now_ns,
                clients=sum(each.clients for each in own.values()),
                waiting=sum(each.waiting for each in own.values()),
                version=own[DEFAULT_MODEL].version if DEFAULT_MODEL in own else 0,
            )
        new = sum(now_ns - at_ns < _NEW_NS for at_ns in self._joined_ns.copy().values())
        return AgentFigures(whole, own, new)

    def save(self) -> None:
        """Call it regularly, even with no recording: it forgets what is no longer needed."""
        with self._lock:
            left, removed = _take_all(self._left), _take_all(self._removed)
            client_stamps, updates = self._client_stamps.take(), _take_all(self._updates)
            self._take_log()
            logs, self._unsaved = self._unsaved, []
            if self._recorder:
                log = {kind: np.concatenate([each[kind] for each in logs]) for kind in logs[0]}
                log["client_stamps"] = client_stamps
                self._recorder.add(Stamps(log, updates, self._names.copy(), self._clients.copy()))
            for connection in left:
                del self._clients[connection]
            for number in removed:
                del self._names[number], self._by_model[number]

    def close(self) -> None:
        self.save()
        if self._recorder:
            self._recorder.close()

    def _take_log(self) -> int:
        """Returns the time up to which it has counted."""
        log, now_ns = self._log.take(), self._clock()
        for recent in (self._whole, *self._by_model.copy().values()):
            recent.add(log, now_ns)
        self._unsaved.append(log)
        return now_ns


def _take_all(items: deque[T]) -> list[T]:
    """Another thread may be adding more."""
    return [items.popleft() for _ in range(len(items))]
