"""A recording on disk: a file of chunks, each a length and an archive that stands alone."""

import json
import math
import os
import re
import struct
import threading
import time
from collections import deque
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct, structs

from bench.errors import Damaged
from bench.store import tables
from bench.store.archive import Archive, decode_archive
from bench.store.files import read_bytes, write_atomically
from bench.store.headers import Nanoseconds
from bench.store.upgrade import FORMAT

SUFFIX = ".timeline"
Arguments = dict[str, Any]  # the keywords that a user gave to a span or a mark
# Its kind, name (or key, or keys), start, end, thread and arguments.
BufferedEvent = tuple[int, Any, int, int, int, Arguments | None]
_FRAME = struct.Struct("<4sQ")
_MAGIC = b"abtl"
_LONGEST_TEXT, _MOST_ITEMS, _DEEPEST = 1000, 100, 4


class RecordedProcess(Struct, frozen=True, kw_only=True):
    id: str  # random, so that copies of one recording can be told from another recording
    name: str
    host: str
    clock_host: str
    pid: int
    listens: bool  # whether its clock is the reference
    keep_last: Annotated[int, Meta(gt=0)] | None
    started_ns: Nanoseconds
    started_wall_ns: Nanoseconds


class Detail(Struct, frozen=True, omit_defaults=True):
    args: Arguments | None = None
    keys: tuple[str, ...] = ()  # a batch's


class ChunkHeader(RecordedProcess, frozen=True, kw_only=True):
    format: int
    total: int  # every event so far, kept or not
    flushed_ns: Nanoseconds
    names: list[str]
    details: list[Detail]
    threads: dict[str, str]  # their names, by the id in the table of events


Chunk = Archive[ChunkHeader]


class ChunkFile:
    def __init__(self, folder: Path, process: RecordedProcess) -> None:
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", process.name)[:60]
        self._path = folder / f"{stem}-{process.pid}-{process.id}{SUFFIX}"
        self._process, self._size = process, 0
        # With keep_last: the chunks that a rewrite of the file keeps, each with its event count.
        self._newest: deque[tuple[int, bytes]] = deque()

    @property
    def is_new(self) -> bool:
        return not self._size

    def append(
        self, events: list[BufferedEvent], probes: list[tuple[int, ...]], total: int
    ) -> None:
        """`total` counts every event so far, kept or not. A failed write leaves no torn chunk."""
        if keep_last := self._process.keep_last:
            events = events[-keep_last:]
        body = _encode(events, probes, self._process, total).encode()
        chunk = _FRAME.pack(_MAGIC, len(body)) + body
        self._path.parent.mkdir(parents=True, exist_ok=True)
        if keep_last:
            self._newest.append((len(events), chunk))
            kept = sum(count for count, _ in self._newest)
            while kept - self._newest[0][0] >= keep_last:
                kept -= self._newest.popleft()[0]
            if self._size > sum(len(data) for _, data in self._newest) * 2:
                whole = b"".join(data for _, data in self._newest)
                write_atomically(self._path, whole)
                self._size = len(whole)
                return
        try:
            with self._path.open("ab") as file:
                file.write(chunk)
        except OSError:
            os.truncate(self._path, self._size)
            raise
        self._size += len(chunk)


def read_chunks(path: Path) -> tuple[list[Chunk], bool]:
    """The whole chunks, and whether a torn one followed them."""
    data, at, chunks = read_bytes(path), 0, []
    while at + _FRAME.size <= len(data):
        magic, length = _FRAME.unpack_from(data, at)
        if magic != _MAGIC:
            raise Damaged(path, f"no chunk starts at byte {at}")
        end = at + _FRAME.size + length
        if end > len(data):
            break
        chunks.append(_decode(data[at + _FRAME.size : end], path))
        at = end
    return chunks, at < len(data)


def _decode(data: bytes, path: Path) -> Chunk:
    chunk = decode_archive(data, ChunkHeader, path)
    chunk.require(["events", "probes"], path)
    events, header = chunk.tables["events"], chunk.header
    is_named = (events["name"] >= 0) & (events["name"] < len(header.names))
    if not is_named.all() or (events["detail"] >= len(header.details)).any():
        raise Damaged(path, "an event refers to a name or a detail that its chunk lacks")
    return chunk


def _encode(
    events: list[BufferedEvent], probes: list[tuple[int, ...]], process: RecordedProcess, total: int
) -> Chunk:
    names: dict[str, int] = {}
    details: list[Detail] = []
    log = tables.Log(tables.EVENTS)
    for kind, name, start, end, thread, args in events:
        keys: tuple[str, ...] = ()
        if kind in (tables.BATCH, tables.DEVICE_BATCH):
            name, keys = "batch", tuple(map(key_text, name))
        elif type(name) is not str:
            name = key_text(name)
        detail = -1
        if args or keys:
            detail = len(details)
            details.append(Detail(plain(args) if args else None, keys))
        index = names.setdefault(name, len(names))
        # A thread's id may need all 64 bits, so it is halved to fit a signed integer.
        log.write(log.pack(kind, index, start, end or start, thread >> 1, detail))
    header = ChunkHeader(
        **structs.asdict(process),
        format=FORMAT,
        total=total,
        flushed_ns=time.perf_counter_ns(),
        names=list(names),
        details=details,
        threads={str((each.ident or 0) >> 1): each.name for each in threading.enumerate()},
    )
    probe_table = np.array(probes, tables.dtype_of(tables.PROBES))
    return Archive(header, {"events": log.table(), "probes": probe_table})


def key_text(key: Any) -> str:
    """Equal for keys that the wire may have changed: a tuple into a list, say."""
    value = plain(key, limited=False)
    return value if isinstance(value, str) else json.dumps(value)


def plain(value: Any, depth: int = 0, limited: bool = True) -> Any:
    """Any value as JSON of a bounded size."""
    most, longest = (_MOST_ITEMS, _LONGEST_TEXT) if limited else (None, None)
    try:
        if value is None or type(value) in (bool, int):
            return value
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, int):
            return value if isinstance(value, bool) else int(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, dict) and depth < _DEEPEST:
            return {_exact(k): plain(v, depth + 1, limited) for k, v in list(value.items())[:most]}
        if isinstance(value, list | tuple) and depth < _DEEPEST:
            return [plain(item, depth + 1, limited) for item in value[:most]]
        return _exact(value)[:longest]
    except Exception:  # the user's own __str__
        return f"<{type(value).__name__}>"


def _exact(value: object) -> str:
    """A `str` and no subclass of it, which a user's own `__str__` may return."""
    return str.__str__(str(value))
