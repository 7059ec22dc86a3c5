"""A recording on disk: a file of chunks, each a length and an archive that stands alone."""

import contextlib
import io
import multiprocessing
import os
import re
import secrets
import socket
import struct
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import psutil
from msgspec import Meta, Struct, structs

from bench.errors import Damaged, RunFailed
from bench.host.clock import clock_host
from bench.store import sizes, tables
from bench.store.archive import Archive, read_archive
from bench.store.files import reading, write_atomically
from bench.store.headers import Nanoseconds
from bench.store.upgrade import FORMAT, SERVER_FORMAT
from bench.store.user_values import key_text, plain

SUFFIX = ".timeline"
Arguments = dict[str, Any]  # the keywords that a user gave to a span or a mark
# Its kind, name (or key, or keys), start, end, thread and arguments.
BufferedEvent = tuple[int, Any, int, int, int, Arguments | None]
_FRAME = struct.Struct("<4sQ")
_MAGIC = b"abtl"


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
    parent: str | None = None  # equal for the children of one process, if multiprocessing made them
    visible_devices: str | None = None  # CUDA_VISIBLE_DEVICES

    def file_stem(self) -> str:
        return f"{re.sub(r'[^A-Za-z0-9_-]', '_', self.name)[:60]}-{self.pid}-{self.id}"


def describe_this_process(name: str, listens: bool, keep_last: int | None) -> RecordedProcess:
    parent = None
    if process := multiprocessing.parent_process():
        with contextlib.suppress(psutil.Error):
            parent = f"{process.pid}/{psutil.Process(process.pid).create_time()}"
    return RecordedProcess(
        id=secrets.token_hex(4),
        name=name,
        host=socket.gethostname(),
        clock_host=clock_host(),
        pid=os.getpid(),
        listens=listens,
        keep_last=keep_last,
        started_ns=time.perf_counter_ns(),
        started_wall_ns=time.time_ns(),
        parent=parent,
        visible_devices=os.environ.get("CUDA_VISIBLE_DEVICES"),
    )


class Detail(Struct, frozen=True, omit_defaults=True, gc=False):
    args: Arguments | None = None
    keys: tuple[str, ...] = ()  # a batch's


class RecordedSettings(Struct, frozen=True):
    """The settings of a `bench.Server` that its report needs."""

    transport: str
    batch: bool
    max_batch: int
    max_wait_ms: Annotated[float, Meta(ge=0)] | Literal["auto"]
    overlap: bool
    states_per_request: int


class ServedClient(Struct, frozen=True, array_like=True):
    """Who is at the other end of a connection."""

    connection: int
    model: int
    slot: int
    host: str
    clock_host: str
    pid: int


class ServerHeader(Struct, frozen=True, kw_only=True):
    """Marks a chunk of the recording of a server's agent."""

    settings: RecordedSettings
    device: str
    models: list[tuple[int, str]]  # the number and name of each that the chunk's batches ran
    clients: list[ServedClient]  # those whose stamps are in the chunk
    batches_before: Annotated[int, Meta(ge=0)]  # run before this chunk's, whether saved or not
    batches_deleted: Annotated[int, Meta(ge=0)] = 0  # of those, to stay within `record_mb`


ServerStamps = Archive[ServerHeader]


class ChunkHeader(RecordedProcess, frozen=True, kw_only=True):
    format: int
    total: int  # every event so far, kept or not
    flushed_ns: Nanoseconds
    names: list[str]
    details: list[Detail]
    threads: dict[str, str]  # their names, by the id in the table of events
    flushed_wall_ns: Nanoseconds | None = None
    # The block of the tail that its events came from, and the offset at which they ended.
    from_tail: tuple[int, int] | None = None
    is_last: bool | None = None  # None if its writer does not say
    server: ServerHeader | None = None


Chunk = Archive[ChunkHeader]


def part_of(path: Path) -> tuple[Path, int]:
    """The name that all parts of a file share, and which of them this is."""
    found = re.fullmatch(rf"(.+-[0-9a-f]{{8}})\.([0-9]+){SUFFIX}", path.name)
    return (path.with_name(found[1] + SUFFIX), int(found[2])) if found else (path, 0)


class ChunkFile:
    def __init__(self, folder: Path, process: RecordedProcess, part: int | None = None) -> None:
        """A process may write several files in turn, as numbered parts."""
        self.path = folder / f"{process.file_stem()}{'' if part is None else f'.{part}'}{SUFFIX}"
        self._process, self.size = process, 0
        # With keep_last: the chunks that a rewrite of the file keeps, each with its event count.
        self._newest: deque[tuple[int, bytes]] = deque()
        self._newest_events = self._newest_bytes = 0

    @property
    def is_new(self) -> bool:
        return not self.size

    def append(
        self,
        events: list[BufferedEvent],
        probes: list[tuple[int, ...]],
        total: int,
        from_tail: tuple[int, int] | None = None,
        is_last: bool | None = None,
        stamps: ServerStamps | None = None,
    ) -> None:
        """Write a chunk, or nothing if that fails. `total` counts all events, kept or not."""
        if keep_last := self._process.keep_last:
            events = events[-keep_last:]
        made = make_chunk(events, probes, self._process, total)
        header = structs.replace(made.header, from_tail=from_tail, is_last=is_last)
        if stamps:
            header = structs.replace(header, format=SERVER_FORMAT, server=stamps.header)
        body = Archive(header, made.tables | (stamps.tables if stamps else {})).encode()
        chunk = _FRAME.pack(_MAGIC, len(body)) + body
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.path.open("ab") as file:
                file.write(chunk)
        except OSError:
            os.truncate(self.path, self.size)
            raise
        self.size += len(chunk)
        if keep_last:
            self._forget_old_chunks(len(events), chunk, keep_last)

    def _forget_old_chunks(self, count: int, chunk: bytes, keep_last: int) -> None:
        newest = self._newest
        # An idle process writes only probes. Those next to its events are all that they need.
        if not count and len(newest) > 1 and not newest[-1][0] and not newest[-2][0]:
            self._newest_bytes -= len(newest.pop()[1])
        newest.append((count, chunk))
        self._newest_events += count
        self._newest_bytes += len(chunk)
        while self._newest_events - newest[0][0] >= keep_last:
            old_count, old_chunk = newest.popleft()
            self._newest_events -= old_count
            self._newest_bytes -= len(old_chunk)
        if self.size > 2 * self._newest_bytes:
            with contextlib.suppress(RunFailed):  # the file is whole as it is, only longer
                write_atomically(self.path, b"".join(data for _, data in newest))
                self.size = self._newest_bytes


def read_chunks(path: Path) -> Iterator[tuple[Chunk | None, int]]:
    """One chunk at a time, with its size in bytes. A torn one at the end is None."""
    with reading(path) as file:
        at, size = 0, os.fstat(file.fileno()).st_size
        while at + _FRAME.size <= size:
            magic, length = _FRAME.unpack(file.read(_FRAME.size).ljust(_FRAME.size))
            if magic != _MAGIC:
                raise Damaged(path, f"no chunk starts at byte {at}")
            if at + _FRAME.size + length > size:
                break
            sizes.CHUNK.check(path, length)
            yield _decode(file.read(length), path), _FRAME.size + length
            at += _FRAME.size + length
        if at < size:
            yield None, size - at


def _decode(data: bytes, path: Path) -> Chunk:
    chunk = read_archive(io.BytesIO(data), ChunkHeader, path, sizes.CHUNK)
    chunk.require(["events", "probes"], path)
    events, header = chunk.tables["events"], chunk.header
    is_named = (events["name"] >= 0) & (events["name"] < len(header.names))
    if not is_named.all() or (events["detail"] >= len(header.details)).any():
        raise Damaged(path, "an event refers to a name or a detail that its chunk lacks")
    if header.server:
        chunk.require(list(tables.OF_A_SERVER), path)
        served, numbers, batches, _ = (chunk.tables[kind] for kind in tables.OF_A_SERVER)
        if not tables.holds_all(batches, served) or len(numbers) != len(served):
            raise Damaged(path, "its batches do not hold the requests that it served")
    return chunk


def make_chunk(
    events: list[BufferedEvent], probes: list[tuple[int, ...]], process: RecordedProcess, total: int
) -> Chunk:
    names: dict[str, int] = {}
    details: list[Detail] = []
    log = tables.Log(tables.EVENTS)
    for kind, name, start, end, thread, args in events:
        keys: tuple[str, ...] = ()
        if kind in (tables.BATCH, tables.DEVICE_BATCH):
            is_several = isinstance(name, list | tuple | np.ndarray | range)
            name, keys = "batch", tuple(map(key_text, name if is_several else [name]))
        elif name is None and args:  # it was given by keyword
            args = dict(args)
            name = key_text(args.pop("name", None) or args.pop("key", None))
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
        names=list(names),
        details=details,
        flushed_ns=time.perf_counter_ns(),
        flushed_wall_ns=time.time_ns(),
        threads=thread_names(threading.enumerate()),
    )
    probe_table = np.array(probes, tables.dtype_of(tables.PROBES))
    return Archive(header, {"events": log.table(), "probes": probe_table})


def thread_names(threads: list[threading.Thread]) -> dict[str, str]:
    return {str((each.ident or 0) >> 1): each.name for each in threads}
