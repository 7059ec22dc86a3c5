"""`record=`: the agent's and the clients' stamps, as recordings that `report` reads.

They go into files of their own and not through `bench.timeline`, which the user's processes may be
using for a recording of theirs.
"""

import contextlib
import functools
import logging
import multiprocessing.util
import os
import queue
import threading
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path

from bench.host.probes import probe, tightest
from bench.host.streams import printable
from bench.store import chunks, tables
from bench.store.chunks import BufferedEvent

_FLUSH_NS, _PROBE_NS, _PROBE_TIMEOUT_S = 500_000_000, 5_000_000_000, 1.0
_CLOSING_S = 3
_MOST_WAITING = 1000  # messages of stamps, which come four times a second and with each `stats`


@dataclass(frozen=True)
class RecordingSettings:
    """Where and how a server and its clients record."""

    folder: str
    prefix: str  # of its requests' keys, so that several servers can share the folder
    most_states: int  # in a request
    settings: str  # the server's, as a JSON object
    clock_port: int | None = None  # where a client on another host can probe the agent's clock


@dataclass(frozen=True)
class Stamps:
    """What the agent did in the last moment."""

    device: str
    log: tables.Tables
    updates: list[tuple[int, int, int]]  # each one's version, start and end
    joins: list[tuple[int, int, int]]  # each new connection's slot, number and time


class RecordingFile:
    def __init__(self, name: str, folder: str, listens: bool = False) -> None:
        process = chunks.describe_this_process(name, listens, keep_last=None)
        self._file, self._folder = chunks.ChunkFile(Path(folder), process), folder
        self._total, self._has_warned = 0, False

    def write(
        self,
        events: list[BufferedEvent],
        probes: list[tuple[int, ...]],
        is_last: bool | None = None,
    ) -> None:
        """A full disk gives one warning, and does not stop the serving."""
        self._total += len(events)
        try:
            self._file.append(events, probes, self._total, is_last=is_last)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                text = "actorbench server: cannot write to %s (%s); events are lost"
                logging.getLogger("actorbench").warning(
                    text, printable(str(self._folder)), error.strerror
                )


class AgentRecorder:
    """Writes in a thread of its own, so that a stuck disk loses stamps and holds up nobody."""

    def __init__(self, record: RecordingSettings) -> None:
        self._record = record
        self._backlog: queue.Queue[Stamps | None] = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, stamps: Stamps) -> None:
        with contextlib.suppress(queue.Full):
            self._backlog.put_nowait(stamps)

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._backlog.put_nowait(None)
            self._writer.join(_CLOSING_S)

    def _write(self) -> None:
        record = self._record
        file = RecordingFile("agent", record.folder, listens=record.clock_port is not None)
        while stamps := self._backlog.get():
            if len(stamps.log["batches"]) or stamps.updates:
                file.write(_events_of(stamps, record.prefix), [])
        file.write([], [])  # marks how long it ran


def _events_of(stamps: Stamps, prefix: str) -> list[BufferedEvent]:
    """A request's key is the prefix and its client's place."""
    served, batches, thread = stamps.log["served"], stamps.log["batches"], threading.get_ident()
    keys = [f"{prefix}{place}" for place in served["slot"].tolist()]
    events: list[BufferedEvent] = [
        (tables.RECEIVED, key, read, 0, thread, None)
        for key, read in zip(keys, served["read"].tolist())
    ]
    columns = ["closed", "forward_start", "forward_end", "ready", "requests", "states"]
    first = 0
    for closed, start, end, ready, requests, states in batches[columns].tolist():
        own, first = keys[first : first + requests], first + requests
        args = {"device": stamps.device, "states": states}
        events.append((tables.BATCH, own, closed, ready, thread, args))
        events.append((tables.DEVICE_BATCH, own, start, end, thread, args | {"host": closed}))
    for version, start, end in stamps.updates:
        events.append((tables.SPAN, "update", start, end, thread, {"version": version}))
    return events


class RequestRecorder:
    """For all of one process's clients. They write it themselves, so that it needs no thread."""

    def __init__(self, record: RecordingSettings, clock_address: tuple[str, int] | None) -> None:
        self._has_sizes, self._prefix = record.most_states > 1, record.prefix
        self._file, self._clock_address = RecordingFile("client", record.folder), clock_address
        self._events: deque[BufferedEvent] = deque()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._began_ns = time.perf_counter_ns()
        self._is_open = False  # whether the file says that more is to come
        self._flush_at_ns = self._probe_at_ns = self._rounds = 0
        # Unlike atexit, this also runs in multiprocessing's children.
        multiprocessing.util.Finalize(None, self.flush, exitpriority=-100)

    def add(self, slot: int, connection: int, sent_ns: int, received_ns: int, states: int) -> None:
        key = f"{self._prefix}{slot}"
        args = {"states": states} if self._has_sizes else None
        event = (tables.REQUEST, key, sent_ns, received_ns, threading.get_ident(), args)
        self._events.append(event)
        if received_ns >= self._flush_at_ns:
            self.flush(is_last=False)

    def flush(self, is_last: bool = True) -> None:
        """Without a write that says it is the last, the report warns of missing events."""
        # If it is taken, this may be its own thread, collecting a client that was dropped.
        if os.getpid() != self._pid or not self._lock.acquire(blocking=False):
            return
        try:
            # More often at first, so that even a worker that is soon killed leaves something.
            now_ns = time.perf_counter_ns()
            wait_ns = 0 if is_last else min(now_ns - self._began_ns, _FLUSH_NS)
            self._flush_at_ns = now_ns + wait_ns
            events = [self._events.popleft() for _ in range(len(self._events))]
            if events or self._is_open:
                self._file.write(events, self._probes(), is_last)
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
    """One for each server and process. `remote_host` is the server's, if that is not ours."""
    clock_address = (remote_host, record.clock_port) if remote_host and record.clock_port else None
    return RequestRecorder(record, clock_address)
