"""A recording on disk: a file of chunks, each a length and a `Record` that stands alone."""

import json
import math
import os
import re
import struct
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.store import tables
from bench.store.folder import FORMAT, check_format, reading, write_atomically
from bench.store.tables import Record

SUFFIX = ".timeline"
# Its kind, name (or key, or keys), start, end, thread and arguments.
Event = tuple[int, Any, int, int, int, dict[str, Any] | None]
_FRAME = struct.Struct("<4sQ")
_MAGIC = b"abtl"
_LONGEST_TEXT, _MOST_ITEMS, _DEEPEST = 1000, 100, 4


class ChunkFile:
    def __init__(self, folder: Path, about: dict[str, Any]) -> None:
        stem = re.sub(r"[^A-Za-z0-9_-]", "_", about["name"])[:60]
        self._path = folder / f"{stem}-{about['pid']}-{about['id']}{SUFFIX}"
        self._about, self._size = about, 0
        self._newest: deque[tuple[int, bytes]] = deque()  # with keep_last: what a rewrite keeps

    @property
    def is_new(self) -> bool:
        return not self._size

    def append(self, events: list[Event], probes: list[tuple[int, ...]], total: int) -> None:
        """`total` counts every event so far, kept or not. A failed write leaves no torn chunk."""
        if keep_last := self._about["keep_last"]:
            events = events[-keep_last:]
        body = _encode(events, probes, self._about | {"total": total}).encode()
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


def read_chunks(path: Path) -> tuple[list[Record], bool]:
    """The whole chunks, and whether a torn one followed them."""
    with reading(path):
        data, at, records = path.read_bytes(), 0, []
        while at + _FRAME.size <= len(data):
            magic, length = _FRAME.unpack_from(data, at)
            if magic != _MAGIC:
                raise BadInput(f"{path} is damaged: no chunk starts at byte {at}")
            end = at + _FRAME.size + length
            if end > len(data):
                break
            records.append(Record.decode(data[at + _FRAME.size : end]))
            check_format(records[-1].meta["format"], path)
            at = end
    return records, at < len(data)


def _encode(events: list[Event], probes: list[tuple[int, ...]], about: dict[str, Any]) -> Record:
    names: dict[str, int] = {}
    details: list[dict[str, Any]] = []
    log = tables.Log(tables.EVENTS)
    for kind, name, start, end, thread, args in events:
        detail = {"args": plain(args)} if args else {}
        if kind in (tables.BATCH, tables.DEVICE_BATCH):
            name, detail["keys"] = "batch", [key_text(key) for key in name]
        elif type(name) is not str:
            name = key_text(name)
        if detail:
            details.append(detail)
        index = names.setdefault(name, len(names))
        place = len(details) - 1 if detail else -1
        log.write(log.pack(kind, index, start, end or start, thread >> 1, place))
    meta = about | {
        "format": FORMAT,
        "flushed_ns": time.perf_counter_ns(),
        "names": list(names),
        "details": details,
        # Halved, as above, since a thread's id may need all 64 bits.
        "threads": {str((t.ident or 0) >> 1): t.name for t in threading.enumerate()},
    }
    found = {"events": log.table(), "probes": np.array(probes, tables.dtype_of(tables.PROBES))}
    return Record(meta, found)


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
        if isinstance(value, int | float):
            return value if math.isfinite(value) else str(value)
        if isinstance(value, dict) and depth < _DEEPEST:
            return {str(k): plain(v, depth + 1, limited) for k, v in list(value.items())[:most]}
        if isinstance(value, list | tuple) and depth < _DEEPEST:
            return [plain(item, depth + 1, limited) for item in value[:most]]
        return str(value)[:longest]
    except Exception:  # the user's own __str__
        return f"<{type(value).__name__}>"
