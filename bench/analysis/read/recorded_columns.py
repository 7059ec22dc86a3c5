"""One process's recorded events as columns, built a chunk at a time.

What only a picture or a listing shows, such as a span's arguments, stays packed until it is needed.
"""

import pickle
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bench.analysis.read.events import Columns, rows_by
from bench.errors import Damaged
from bench.store import tables
from bench.store.chunks import Arguments, Chunk

NAMED = (tables.MARK, tables.SPAN, tables.IDLE_SPAN, tables.DEVICE_SPAN)
ON_DEVICE = (tables.DEVICE_SPAN, tables.DEVICE_BATCH)
Texts = tuple[list[str], list[Arguments | None], list[tuple[str, ...]]]  # names, arguments, keys


@dataclass(frozen=True, eq=False)
class Recorded(Columns):
    """An index is -1 where the event has no such thing. Integers may be as narrow as 8 bits."""

    kind: np.ndarray
    start: np.ndarray
    end: np.ndarray
    host_start: np.ndarray  # differs from `start` for an event on a device
    thread: np.ndarray  # this and the next three are indexes into the `Vocabulary`
    name: np.ndarray  # of a span or a mark
    device: np.ndarray
    iteration: np.ndarray  # the one that the event itself names
    key: np.ndarray  # a request's or a receipt's, hashed; for a batch, its first in `batch_keys`
    requests: np.ndarray  # in a batch
    states: np.ndarray
    chunk: np.ndarray  # this and the next two say where its texts are
    text: np.ndarray
    detail: np.ndarray

    def rows(self, *kinds: int) -> np.ndarray:
        return np.flatnonzero(np.isin(self.kind, kinds))

    def timed_on_device(self, rows: np.ndarray, kind: int) -> np.ndarray:
        """For each row, the row of that kind with the device's own times, or else the same row."""
        timed, found = self.rows(kind), rows.copy()
        _, on_host, on_device = np.intersect1d(
            self.start[rows], self.host_start[timed], return_indices=True
        )
        found[on_host] = timed[on_device]
        return found


@dataclass(frozen=True)
class Vocabulary:
    threads: list[str]
    names: list[str]
    devices: list[str]
    iterations: list[str]
    batch_keys: np.ndarray  # the hashed keys of all batches, one batch after another
    packed_texts: list[bytes]  # for each chunk

    def texts_of(self, chunk: int) -> Texts:
        texts: Texts = pickle.loads(self.packed_texts[chunk])  # which `add` pickled
        return texts


@dataclass
class ColumnBuilder:
    path: Path
    _parts: list[dict[str, np.ndarray]] = field(default_factory=list)
    _thread_names: dict[str, str] = field(default_factory=dict)
    _threads: dict[int, int] = field(default_factory=dict)
    _names: dict[str, int] = field(default_factory=dict)
    _devices: dict[str, int] = field(default_factory=dict)
    _iterations: dict[str, int] = field(default_factory=dict)
    _batch_keys: list[np.ndarray] = field(default_factory=list)
    _keys_so_far: int = 0
    _packed: list[bytes] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        table, names, details = chunk.tables["events"], chunk.header.names, chunk.header.details
        self._thread_names |= chunk.header.threads
        args, keys = [each.args for each in details], [each.keys for each in details]
        kind, text = table["kind"].clip(-1), table["name"]
        detail = table["detail"].clip(-1)  # -1 picks the entry added for it
        counts = np.fromiter(map(len, [*keys, ()]), np.int32)
        first_keys = self._keys_so_far + np.cumsum(counts) - counts
        device, iteration, states = self._read_arguments(args)[detail].T
        is_batch = np.isin(kind, (tables.BATCH, tables.DEVICE_BATCH))
        hashes = np.fromiter(map(hash, names), np.int64)
        wide = {
            "start": table["start"].copy(),
            "end": np.maximum(table["end"], table["start"]),
            "host_start": self._host_starts(table, args, device),
            "key": np.where(is_batch, first_keys[detail], hashes[text]),
        }
        small = {
            "kind": kind,
            "thread": self._index_threads(table["thread"]),
            "name": self._index_names(names, text, np.isin(kind, NAMED)),
            "device": device,
            "iteration": iteration,
            "requests": counts[detail],
            "states": np.where(states >= 0, states, counts[detail]),
            "chunk": np.full(len(table), len(self._packed)),
            "text": text,
            "detail": detail,
        }
        self._parts.append(wide | {name: _narrow(column) for name, column in small.items()})
        self._batch_keys.append(np.array([hash(key) for own in keys for key in own], np.int64))
        self._keys_so_far += int(counts.sum())
        self._packed.append(pickle.dumps((names, args, keys)))

    def finish(self) -> tuple[dict[str, np.ndarray], Vocabulary]:
        """The columns of `Recorded`, in the order written and on the process's own clock."""
        threads = [f"{self._thread_names.get(str(n), 'thread')} {n * 2:#x}" for n in self._threads]
        vocabulary = Vocabulary(
            threads=threads,
            names=list(self._names),
            devices=list(self._devices),
            iterations=list(self._iterations),
            batch_keys=np.concatenate(self._batch_keys),
            packed_texts=self._packed,
        )
        return vars(Recorded.join(self._parts)), vocabulary

    def _read_arguments(self, args: list[Arguments | None]) -> np.ndarray:
        """The device, iteration and states of each, and a last row for an event without any."""
        found = np.full((len(args) + 1, 3), -1, np.int32)
        given = [(row, own) for row, own in enumerate(args) if own]
        for column, key, known in (
            (0, "device", self._devices),
            (1, "iteration", self._iterations),
        ):
            found[[row for row, own in given if key in own], column] = [
                known.setdefault(str(own[key]), len(known)) for _, own in given if key in own
            ]
        for row, own in given:
            if type(states := own.get("states")) is int and 0 <= states < 2**31:
                found[row, 2] = states
        return found

    def _host_starts(
        self, table: np.ndarray, args: list[Arguments | None], device: np.ndarray
    ) -> np.ndarray:
        starts = table["start"].copy()
        for row in np.flatnonzero(np.isin(table["kind"], ON_DEVICE)).tolist():
            start = (args[table["detail"][row]] or {}).pop("host", None) if device[row] >= 0 else ""
            if type(start) is not int or abs(start) >= 2**62:
                raise Damaged(self.path, "an event on a device lacks its device or its host's time")
            starts[row] = start
        return starts

    def _index_threads(self, threads: np.ndarray) -> np.ndarray:
        distinct, which = np.unique(threads, return_inverse=True)
        indexes = [self._threads.setdefault(n, len(self._threads)) for n in distinct.tolist()]
        return np.array(indexes, int)[which]

    def _index_names(self, names: list[str], text: np.ndarray, is_named: np.ndarray) -> np.ndarray:
        indexes, used = np.full(len(names), -1, np.int32), np.unique(text[is_named]).tolist()
        indexes[used] = [self._names.setdefault(names[each], len(self._names)) for each in used]
        return np.where(is_named, indexes[text], -1)


def _narrow(column: np.ndarray) -> np.ndarray:
    """In the smallest signed type that holds it, which halves a long recording's memory."""
    return column.astype(np.min_scalar_type(-1 - int(column.max(initial=0))))


def iterations_of(events: Recorded) -> np.ndarray:
    """Each event's iteration: its own, or else the last one named, or -1 before the first."""
    # A device runs behind its host, so its events say nothing of those that follow.
    names_one = (events.iteration >= 0) & ~np.isin(events.kind, ON_DEVICE)
    last_naming = np.maximum.accumulate(np.where(names_one, np.arange(len(events)), -1))
    inherited = np.where(last_naming >= 0, events.iteration[last_naming], -1)
    return np.where(events.iteration >= 0, events.iteration, inherited)


def kept_by(skip: int, events: Recorded) -> np.ndarray:
    """Which events `--skip` keeps. Without iterations, it drops the first of each name."""
    is_kept = np.ones(len(events), bool)
    if not skip:
        return is_kept
    named = events.iteration[events.iteration >= 0]
    if not len(named):
        for _, rows in rows_by(events.name.astype(np.int64) * 256 + events.kind):
            is_kept[rows[:skip]] = False
        return is_kept
    distinct, firsts = np.unique(named, return_index=True)
    return np.isin(iterations_of(events), distinct[np.argsort(firsts)][skip:])
