"""Read the recordings of a user's program, and put them on one clock."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.errors import BadInput
from bench.store import tables
from bench.store.chunks import SUFFIX, Arguments, Chunk, ChunkHeader, Detail, read_chunks
from bench.store.clock_fit import ClockFit, fit_clock

ON_DEVICE = (tables.DEVICE_SPAN, tables.DEVICE_BATCH)
_NO_DETAIL = Detail()


class Event(NamedTuple):
    start: float
    end: float
    kind: int
    name: str  # for a request or a receipt, its key
    thread: str
    args: Arguments
    keys: tuple[str, ...]  # a batch's
    host_start: float  # differs from `start` for an event on a device


@dataclass(frozen=True)
class Recording:
    name: str
    header: ChunkHeader
    events: list[Event]  # by their start
    dropped: int
    fit: ClockFit | None  # None if uncorrected
    bound_ns: int


@dataclass(frozen=True)
class Recordings:
    processes: list[Recording]
    wall_ns: int
    notes: list[str]


@dataclass(frozen=True)
class _File:
    path: Path
    chunks: list[Chunk]
    header: ChunkHeader
    probes: np.ndarray


def read_recordings(folders: list[Path]) -> Recordings:
    notes: list[str] = []
    files = _latest_run(_read_files(folders, notes), notes)
    fits = _fit_clocks(files)
    placed = [fit or _by_wall_clock(file, files, fits) for file, fit in zip(files, fits)]
    origin_ns, wall_ns = min(
        (int(fit.correct(np.array([f.header.started_ns]), 0)[0]), f.header.started_wall_ns)
        for f, fit in zip(files, placed)
    )
    uses = Counter(file.header.name for file in files)
    processes: list[Recording] = []
    for file, fit, place in zip(files, fits, placed):
        header, events = file.header, _events(file, place, origin_ns)
        name = header.name
        if uses[name] > 1:
            name += f" ({header.host}:{header.pid})"
        if name in (each.name for each in processes):
            name += f" {header.id}"
        dropped = max(header.total - len(events), 0)
        stamps = np.concatenate([chunk.tables["events"]["start"] for chunk in file.chunks])
        stamps = stamps[-len(events) :] if events else np.array([header.flushed_ns])
        bound_ns = fit.bound_over(int(stamps.min()), int(stamps.max())) if fit else 0
        if dropped:
            notes.append(f"{name} dropped {dropped:,} of its {header.total:,} events.")
        processes.append(Recording(name, header, events, dropped, fit, bound_ns))
    return Recordings(processes, wall_ns, notes)


def _read_files(folders: list[Path], notes: list[str]) -> list[_File]:
    found: dict[str, _File] = {}
    for folder in folders:
        paths = sorted(folder.rglob(f"*{SUFFIX}")) if folder.is_dir() else []
        if not paths:
            why = "holds neither a run.json nor recordings" if folder.is_dir() else "is no folder"
            raise BadInput(f"{folder} {why}")
        for path in paths:
            chunks, is_torn = read_chunks(path)
            if is_torn:
                notes.append(f"The last chunk of {path.name} is torn, and was skipped.")
            if chunks:
                probes = np.concatenate([chunk.tables["probes"] for chunk in chunks])
                file = _File(path, chunks, chunks[-1].header, probes)
                # Of two copies of one recording, the later is the longer.
                other = found.get(file.header.id, file)
                found[file.header.id] = max(file, other, key=lambda f: f.header.flushed_ns)
    if not found:
        raise BadInput(f"{folders[0]} holds no whole chunk of a recording")
    return sorted(found.values(), key=lambda f: (f.header.name, f.header.started_wall_ns))


def _latest_run(files: list[_File], notes: list[str]) -> list[_File]:
    """Leave out the files of an earlier run of the program into the same folder.

    On each host, files that overlap in time are one run. A file is stale if a later run has a
    process of its name, unless its run probed the newest reference clock: then it is a worker
    that was restarted.
    """
    stale: set[Path] = set()
    listeners = [file.header for file in files if file.header.listens]
    latest = max(listeners, key=lambda header: header.started_wall_ns, default=None)
    reference_ns = latest.started_ns if latest else np.inf
    by_host = defaultdict(list)
    for file in sorted(files, key=lambda file: file.header.started_wall_ns):
        by_host[file.header.host].append(file)
    for own in by_host.values():
        runs: list[list[_File]] = []
        until_ns = 0
        for file in own:
            header = file.header
            if not runs or header.started_wall_ns > until_ns:
                runs.append([])
            runs[-1].append(file)
            lasted_ns = header.flushed_ns - header.started_ns
            until_ns = max(until_ns, header.started_wall_ns + lasted_ns)
        later: set[str] = set()
        for run in reversed(runs):
            names = {file.header.name for file in run}
            is_current = any((file.probes["reference"] >= reference_ns).any() for file in run)
            stale |= {file.path for file in run if names & later and not is_current}
            later |= names
    if stale:
        notes.append(f"{len(stale)} recording(s) of an earlier run of the program were left out.")
    return [file for file in files if file.path not in stale]


def _fit_clocks(files: list[_File]) -> list[ClockFit | None]:
    """A process without probes of its own shares its host's clock."""
    homes = {file.header.clock_host for file in files if file.header.listens}
    if len(homes) > 1:
        raise BadInput("processes on several hosts used `listen`; only one can be the reference")
    if not homes and not any(len(file.probes) for file in files):
        homes = {files[0].header.clock_host}
    own = [
        fit_clock(file.probes, file.header.clock_host in homes) if len(file.probes) else None
        for file in files
    ]
    of_host = {file.header.clock_host: fit for file, fit in zip(files, own) if fit}
    of_host |= dict.fromkeys(homes, ClockFit())
    return [fit or of_host.get(file.header.clock_host) for file, fit in zip(files, own)]


def _by_wall_clock(file: _File, files: list[_File], fits: list[ClockFit | None]) -> ClockFit:
    def ahead_of_wall(each: _File) -> int:
        return int(each.header.started_ns - each.header.started_wall_ns)

    known, fit = next((other, fit) for other, fit in zip(files, fits) if fit)
    first = next(f for f in files if f.header.clock_host == file.header.clock_host)
    offset_ns = ahead_of_wall(first) - ahead_of_wall(known) + fit.offsets_ns[0]
    return replace(ClockFit(), offsets_ns=(offset_ns,))


def _events(file: _File, fit: ClockFit, origin_ns: int) -> list[Event]:
    titles = {k: v for chunk in file.chunks for k, v in chunk.header.threads.items()}
    events = []
    for chunk in file.chunks:
        table, names, details = chunk.tables["events"], chunk.header.names, chunk.header.details
        times = (fit.correct(table[name], origin_ns).tolist() for name in ("start", "end"))
        columns = (table[name].tolist() for name in ("kind", "name", "thread", "detail"))
        for start, end, kind, name, thread, index in zip(*times, *columns):
            detail = details[index] if index >= 0 else _NO_DETAIL
            args, host_start = detail.args or {}, start
            if kind in ON_DEVICE:
                host_start = float(fit.correct(np.array([args.pop("host")]), origin_ns)[0])
            title = f"{titles.get(str(thread), 'thread')} {thread * 2:#x}"
            events.append(
                Event(start, end, kind, names[name], title, args, detail.keys, host_start)
            )
    return sorted(events[-(file.header.keep_last or len(events)) :], key=lambda e: e[0])
