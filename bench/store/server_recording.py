"""Write what `record=` records: an agent's tables, and the stamps that its clients sent it.

Each request has its connection and its number on that connection. A chunk can therefore be read
without the chunks before it, which may have been lost or deleted.
"""

import contextlib
import logging
import queue
import threading
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from msgspec import structs

from bench.host.streams import printable
from bench.store import chunks, tables
from bench.store.archive import Archive
from bench.store.chunks import (
    BufferedEvent,
    RecordedSettings,
    ServedClient,
    ServerHeader,
    ServerStamps,
)

UPDATE_SPAN = "update"
_CLOSING_S = 3
_MOST_WAITING = 40  # handfuls of stamps; there are four a second
_PARTS = 16  # of a full recording. The oldest is deleted whole.


@dataclass(frozen=True)
class RecordingSettings:
    folder: str
    most_bytes: int  # for each agent


@dataclass(frozen=True)
class Stamps:
    """What an agent has done since its previous `Stamps`."""

    log: tables.Tables  # `served`, `batches` and `client_stamps`
    updates: list[tuple[str, int, int, int]]  # each one's model, version, start and end
    models: dict[int, str]
    clients: dict[int, ServedClient]  # by connection; also those that have left since


class AgentRecorder:
    """Writes in a thread of its own, so that a stuck disk loses stamps and delays nobody."""

    def __init__(self, record: RecordingSettings, settings: RecordedSettings, device: str) -> None:
        self._settings, self._device = settings, device
        self._parts = _Parts(record)
        self._chunk_bytes = record.most_bytes // _PARTS
        self._served: Counter[int] = Counter()  # requests so far, by connection
        self._batches = 0
        # Each entry is some chunks, and the spans that go with the first. None ends the thread.
        self._backlog: queue.Queue[tuple[list[ServerStamps], list[BufferedEvent]] | None]
        self._backlog = queue.Queue(_MOST_WAITING)
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def add(self, stamps: Stamps) -> None:
        """Call it from one thread at a time, with every `Stamps` in order."""
        log = stamps.log | {"numbers": self._numbers(stamps.log["served"]["slot"])}
        self._served = Counter({c: n for c, n in self._served.items() if c in stamps.clients})
        thread = self._writer.ident or 0
        spans: list[BufferedEvent] = [
            (tables.SPAN, UPDATE_SPAN, start, end, thread, {"model": model, "version": version})
            for model, version, start, end in stamps.updates
        ]
        if spans or any(map(len, log.values())):
            made = [self._chunk(part, stamps) for part in self._split(log)]
            with contextlib.suppress(queue.Full):
                self._backlog.put_nowait((made, spans))

    def close(self) -> None:
        with contextlib.suppress(queue.Full):
            self._backlog.put_nowait(None)
        self._writer.join(_CLOSING_S)

    def _numbers(self, connections: np.ndarray) -> np.ndarray:
        numbers = np.empty(len(connections), tables.dtype_of(tables.NUMBERS))
        order = np.argsort(connections, kind="stable")
        distinct, firsts, counts = np.unique(connections[order], True, return_counts=True)
        before = np.array([self._served[each] for each in distinct.tolist()], np.int64)
        numbers["number"][order] = np.arange(len(order)) + np.repeat(before + 1 - firsts, counts)
        self._served.update(dict(zip(distinct.tolist(), counts.tolist())))
        return numbers

    def _split(self, log: tables.Tables) -> Iterator[tables.Tables]:
        """Into chunks that fit a part, if the recording is to be very small."""
        count = sum(table.nbytes for table in log.values()) // self._chunk_bytes + 1
        batches, first = np.array_split(log["batches"], count), 0
        for own, client_stamps in zip(batches, np.array_split(log["client_stamps"], count)):
            rows = slice(first, first + own["requests"].sum())
            first = rows.stop
            served, numbers = log["served"][rows], log["numbers"][rows]
            yield dict(zip(tables.OF_A_SERVER, (served, numbers, own, client_stamps)))

    def _chunk(self, own: tables.Tables, stamps: Stamps) -> ServerStamps:
        connections = np.unique(own["client_stamps"]["connection"]).tolist()
        header = ServerHeader(
            settings=self._settings,
            device=self._device,
            models=[(n, stamps.models[n]) for n in np.unique(own["batches"]["model"]).tolist()],
            clients=[stamps.clients[each] for each in connections],
            batches_before=self._batches,
        )
        self._batches += len(own["batches"])
        return Archive(header, own)

    def _write(self) -> None:
        while entry := self._backlog.get():
            made, spans = entry
            for chunk in made:
                self._parts.write(chunk, spans, is_last=False)
                spans = []
        nothing = {kind: tables.empty(kind) for kind in tables.OF_A_SERVER}
        self._parts.write(self._chunk(nothing, Stamps(nothing, [], {}, {})), [], is_last=True)


class _Parts:
    """An agent's files. A full disk gives one warning, and does not stop the serving."""

    def __init__(self, record: RecordingSettings) -> None:
        self._folder, self._most_bytes = Path(record.folder), record.most_bytes
        self._process = chunks.describe_this_process("agent", listens=False, keep_last=None)
        # Each file, and how many batches had run when it began.
        self._files = deque([(chunks.ChunkFile(self._folder, self._process, 0), 0)])
        self._count, self._spans, self._has_warned = 1, 0, False

    def write(self, stamps: ServerStamps, spans: list[BufferedEvent], is_last: bool) -> None:
        files, part_bytes = self._files, self._most_bytes // _PARTS
        if files[-1][0].size >= part_bytes:
            file = chunks.ChunkFile(self._folder, self._process, self._count)
            files.append((file, stamps.header.batches_before))
            self._count += 1
        self._spans += len(spans)
        try:
            # A chunk is at most one part and its header, so this leaves room for it.
            while len(files) > 1 and self._size() > self._most_bytes - 2 * part_bytes:
                files.popleft()[0].path.unlink(missing_ok=True)
            header = structs.replace(stamps.header, batches_deleted=files[0][1])
            chunk = Archive(header, stamps.tables)
            files[-1][0].append(spans, [], self._spans, is_last=is_last, stamps=chunk)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                text = "actorbench server: cannot write to %s (%s); events are lost"
                folder = printable(str(self._folder))
                logging.getLogger("actorbench").warning(text, folder, error.strerror)

    def _size(self) -> int:
        return sum(file.size for file, _ in self._files)
