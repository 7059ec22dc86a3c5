"""Write what `record=` records: the tables of a server's agent, and its clients' requests.

Both sides give each request its connection and its number on that connection. A chunk can therefore
be joined without the chunks before it, which may have been lost or dropped.

The files are separate from those of `bench.timeline`, which the user's processes may be using too.
"""

import contextlib
import functools
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from bench.host.probes import probe, tightest
from bench.host.streams import printable
from bench.store import chunks, tables
from bench.store.archive import Archive
from bench.store.chunks import BufferedEvent, ServerHeader, ServerSettings, ServerStamps

UPDATE_SPAN = "update"
_FLUSH_NS, _PROBE_NS, _PROBE_TIMEOUT_S = 500_000_000, 5_000_000_000, 1.0
_CLOSING_S = 3
_MOST_WAITING = 1000  # chunks; there are four a second, and one for each call of `stats`
_JOINS = tables.dtype_of(("slot", "connection", "at", "served"))


@dataclass(frozen=True)
class RecordingSettings:
    """Where and how a server and its clients record."""

    folder: str
    server_id: str  # random, so that several servers can share the folder
    settings: str  # a `ServerSettings` as JSON
    clock_port: int | None = None  # where a client on another host can probe the agent's clock


@dataclass(frozen=True)
class Stamps:
    """What the agent has done since its previous `Stamps`."""

    device: str
    log: tables.Tables
    updates: list[tuple[int, int, int]]  # each one's version, start and end
    joins: list[tuple[int, int, int]]  # each new connection's slot, number and time


class _RecordingFile:
    """A full disk gives one warning, and does not stop the serving."""

    def __init__(self, name: str, folder: str, listens: bool = False) -> None:
        process = chunks.describe_this_process(name, listens, keep_last=None)
        self._file, self._folder = chunks.ChunkFile(Path(folder), process), folder
        self._spans, self._has_warned = 0, False

    def write(
        self,
        stamps: ServerStamps,
        spans: list[BufferedEvent],
        probes: list[tuple[int, ...]],
        is_last: bool,
    ) -> None:
        self._spans += len(spans)
        try:
            self._file.append(spans, probes, self._spans, is_last=is_last, stamps=stamps)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                text = "actorbench server: cannot write to %s (%s); events are lost"
                logging.getLogger("actorbench").warning(
                    text, printable(str(self._folder)), error.strerror
                )


class _RequestNumbers:
    """Says which connection sent each served request, and the request's number on it."""

    def __init__(self) -> None:
        # The connections that may still be served. The first row stands for an unknown one.
        self._joins = np.array([(-1, -1, 0, 0)], _JOINS)

    def assign(self, served: np.ndarray, new_joins: list[tuple[int, int, int]]) -> np.ndarray:
        """A request belongs to the last connection that took its slot before the reply."""
        joins = np.append(self._joins, np.array([(*join, 0) for join in new_joins], _JOINS))
        joins = joins[np.lexsort((joins["at"], joins["slot"]))]
        # Sorted by slot and time, each join is followed by its own requests.
        order = np.lexsort(
            (np.append(joins["at"], served["replied"]), np.append(joins["slot"], served["slot"]))
        )
        is_join = order < len(joins)
        rows, owner = order[~is_join] - len(joins), np.cumsum(is_join)[~is_join] - 1
        since_join = np.flatnonzero(~is_join) - np.flatnonzero(is_join)[owner] - 1
        owner[joins["slot"][owner] != served["slot"][rows]] = 0

        senders = np.empty(len(served), tables.dtype_of(tables.SENDERS))
        senders["connection"][rows] = joins["connection"][owner]
        senders["number"][rows] = joins["served"][owner] + since_join
        joins["served"] += np.bincount(owner, minlength=len(joins))
        # A connection's last request may arrive here after its successor's join.
        latest_ns = served["replied"].max(initial=0)
        is_replaced = (np.diff(joins["slot"]) == 0) & (joins["at"][1:] <= latest_ns)
        self._joins = joins[~np.append(is_replaced, False)]
        return senders


class AgentRecorder:
    """Writes in a thread of its own, so that a stuck disk loses stamps and delays nobody."""

    def __init__(self, record: RecordingSettings) -> None:
        self._id = record.server_id
        self._settings = msgspec.json.decode(record.settings, type=ServerSettings)
        self._file = _RecordingFile("agent", record.folder, listens=record.clock_port is not None)
        self._numbers, self._batches, self._device = _RequestNumbers(), 0, ""
        # Each entry is a chunk's stamps, its spans, and whether it is the last.
        self._backlog: queue.Queue[tuple[ServerStamps, list[BufferedEvent], bool]]
        self._backlog = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, stamps: Stamps) -> None:
        """Call it from one thread at a time, with every `Stamps` in order."""
        self._device, served, batches = stamps.device, stamps.log["served"], stamps.log["batches"]
        senders = self._numbers.assign(served, stamps.joins)
        updates: list[BufferedEvent] = [
            (tables.SPAN, UPDATE_SPAN, start, end, self._writer.ident or 0, {"version": version})
            for version, start, end in stamps.updates
        ]
        if len(batches) or updates:
            self._enqueue({"served": served, "senders": senders, "batches": batches}, updates)
        self._batches += len(batches)

    def close(self) -> None:
        self._enqueue({kind: tables.empty(kind) for kind in tables.OF_AN_AGENT}, [], is_last=True)
        self._writer.join(_CLOSING_S)

    def _enqueue(
        self, own: tables.Tables, updates: list[BufferedEvent], is_last: bool = False
    ) -> None:
        header = ServerHeader(self._id, self._settings, self._device, self._batches)
        with contextlib.suppress(queue.Full):
            self._backlog.put_nowait((Archive(header, own), updates, is_last))

    def _write(self) -> None:
        is_last = False
        while not is_last:
            stamps, updates, is_last = self._backlog.get()
            self._file.write(stamps, updates, [], is_last)


class RequestRecorder:
    """Records the requests of all clients in one process. They write, so it needs no thread."""

    def __init__(self, record: RecordingSettings, clock_address: tuple[str, int] | None) -> None:
        self._header, self._clock_address = ServerHeader(record.server_id), clock_address
        self._file = _RecordingFile("client", record.folder)
        self._requests = tables.Log(tables.REQUESTS)
        self._latest: dict[int, tuple[int, int]] = {}  # by slot: its connection, and last number
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._began_ns = time.perf_counter_ns()
        self._is_open = False  # whether the file says that more is to come
        self._flush_at_ns = self._probe_at_ns = self._rounds = 0
        # Unlike atexit, this also runs in multiprocessing's children.
        multiprocessing.util.Finalize(None, self.flush, exitpriority=-100)

    def add(self, slot: int, connection: int, sent_ns: int, received_ns: int, states: int) -> None:
        """Call it for each of a connection's requests, in order. Only the last may be left out."""
        previous, number = self._latest.get(slot, (-1, 0))
        number = number + 1 if previous == connection else 0
        self._latest[slot] = connection, number
        self._requests.add(slot, connection, number, sent_ns, received_ns, states)
        if received_ns >= self._flush_at_ns:
            self.flush(is_last=False)

    def flush(self, is_last: bool = True) -> None:
        """Until a write is marked as the last, the report warns of missing events."""
        # Never block: this thread may hold the lock already, and be collecting a dropped client.
        if os.getpid() != self._pid or not self._lock.acquire(blocking=False):
            return
        try:
            # More often at first, so that even a worker that is soon killed leaves something.
            now_ns = time.perf_counter_ns()
            wait_ns = 0 if is_last else min(now_ns - self._began_ns, _FLUSH_NS)
            self._flush_at_ns = now_ns + wait_ns
            requests = self._requests.take()
            if len(requests) or self._is_open:
                stamps = Archive(self._header, {"requests": requests})
                self._file.write(stamps, [], self._probes(), is_last)
                self._is_open = not is_last
        finally:
            self._lock.release()

    def _probes(self) -> list[tuple[int, ...]]:
        if self._clock_address and time.perf_counter_ns() >= self._probe_at_ns:
            self._probe_at_ns = time.perf_counter_ns() + _PROBE_NS
            with contextlib.suppress(OSError):  # the report then says that the clock is uncorrected
                rows = probe(self._clock_address, time.perf_counter_ns, _PROBE_TIMEOUT_S)
                self._rounds += 1
                return [(self._rounds - 1, *tightest(rows))]
        return []


@functools.cache
def shared_recorder(
    record: RecordingSettings, remote_host: str | None, pid: int
) -> RequestRecorder:
    """The recorder for one server in this process. `remote_host` is None on the server's host."""
    clock_address = (remote_host, record.clock_port) if remote_host and record.clock_port else None
    return RequestRecorder(record, clock_address)
