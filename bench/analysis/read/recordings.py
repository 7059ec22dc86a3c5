"""Read the recordings of a user's program, and put them on one clock."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bench.errors import BadInput
from bench.store import tables
from bench.store.chunks import SUFFIX, read_chunks
from bench.store.clock_fit import ClockFit, fit_clock
from bench.store.folder import reading
from bench.store.tables import Record

ON_DEVICE = (tables.DEVICE_SPAN, tables.DEVICE_BATCH)


class Event(NamedTuple):
    start: float
    end: float
    kind: int
    name: str  # for a request or a receipt, its key
    thread: str
    args: dict[str, Any]
    keys: list[str]  # a batch's
    host_start: float  # differs from `start` for an event on a device


@dataclass(frozen=True)
class Recording:
    name: str
    about: dict[str, Any]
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
    chunks: list[Record]
    about: dict[str, Any]
    probes: np.ndarray


def read_recordings(folders: list[Path]) -> Recordings:
    notes: list[str] = []
    with reading(folders[0]):
        files = _latest_run(_read_files(folders, notes), notes)
        fits = _fit_clocks(files)
        placed = [fit or _by_wall_clock(file, files, fits) for file, fit in zip(files, fits)]
        origin_ns, wall_ns = min(
            (int(fit.correct(np.array([f.about["started_ns"]]), 0)[0]), f.about["started_wall_ns"])
            for f, fit in zip(files, placed)
        )
    uses = Counter(file.about["name"] for file in files)
    processes: list[Recording] = []
    for file, fit, place in zip(files, fits, placed):
        with reading(file.path):
            about, events = file.about, _events(file, place, origin_ns)
            name = about["name"]
            if uses[name] > 1:
                name += f" ({about['host']}:{about['pid']})"
            if name in (each.name for each in processes):
                name += f" {about['id']}"
            dropped = max(about["total"] - len(events), 0)
            stamps = np.concatenate([chunk.tables["events"]["start"] for chunk in file.chunks])
            stamps = stamps[-len(events) :] if events else np.array([about["flushed_ns"]])
            bound_ns = fit.bound_over(int(stamps.min()), int(stamps.max())) if fit else 0
        if dropped:
            notes.append(f"{name} dropped {dropped:,} of its {about['total']:,} events.")
        processes.append(Recording(name, about, events, dropped, fit, bound_ns))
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
            with reading(path):
                if chunks:
                    probes = np.concatenate([chunk.tables["probes"] for chunk in chunks])
                    file = _File(path, chunks, chunks[-1].meta, probes)
                    # Of two copies of one recording, the later is the longer.
                    other = found.get(file.about["id"], file)
                    found[file.about["id"]] = max(file, other, key=lambda f: f.about["flushed_ns"])
    if not found:
        raise BadInput(f"{folders[0]} holds no whole chunk of a recording")
    return sorted(found.values(), key=lambda f: (f.about["name"], f.about["started_wall_ns"]))


def _latest_run(files: list[_File], notes: list[str]) -> list[_File]:
    """Running a program again into one folder must not pool the two runs."""
    stale: set[Path] = set()
    listeners = [file.about for file in files if file.about["listens"]]
    latest = max(listeners, key=lambda about: about["started_wall_ns"], default=None)
    reference_ns = latest["started_ns"] if latest else np.inf
    by_host = defaultdict(list)
    for file in sorted(files, key=lambda file: file.about["started_wall_ns"]):
        by_host[file.about["host"]].append(file)
    for own in by_host.values():
        runs: list[list[_File]] = []
        until_ns = 0
        for file in own:
            about = file.about
            if not runs or about["started_wall_ns"] > until_ns:
                runs.append([])
            runs[-1].append(file)
            lasted_ns = about["flushed_ns"] - about["started_ns"]
            until_ns = max(until_ns, about["started_wall_ns"] + lasted_ns)
        later: set[str] = set()
        for run in reversed(runs):
            names = {file.about["name"] for file in run}
            # Workers that are restarted all probe the one reference.
            is_current = any((file.probes["reference"] >= reference_ns).any() for file in run)
            stale |= {file.path for file in run if names & later and not is_current}
            later |= names
    if stale:
        notes.append(f"{len(stale)} recording(s) of an earlier run of the program were left out.")
    return [file for file in files if file.path not in stale]


def _fit_clocks(files: list[_File]) -> list[ClockFit | None]:
    """A process without probes of its own shares its host's clock."""
    homes = {file.about["clock_host"] for file in files if file.about["listens"]}
    if len(homes) > 1:
        raise BadInput("processes on several hosts used `listen`; only one can be the reference")
    if not homes and not any(len(file.probes) for file in files):
        homes = {files[0].about["clock_host"]}
    own = [
        fit_clock(file.probes, file.about["clock_host"] in homes) if len(file.probes) else None
        for file in files
    ]
    of_host = {file.about["clock_host"]: fit for file, fit in zip(files, own) if fit}
    of_host |= dict.fromkeys(homes, ClockFit())
    return [fit or of_host.get(file.about["clock_host"]) for file, fit in zip(files, own)]


def _by_wall_clock(file: _File, files: list[_File], fits: list[ClockFit | None]) -> ClockFit:
    def ahead_of_wall(each: _File) -> int:
        return int(each.about["started_ns"] - each.about["started_wall_ns"])

    known, fit = next((other, fit) for other, fit in zip(files, fits) if fit)
    first = next(f for f in files if f.about["clock_host"] == file.about["clock_host"])
    offset_ns = ahead_of_wall(first) - ahead_of_wall(known) + fit.offsets_ns[0]
    return replace(ClockFit(), offsets_ns=(offset_ns,))


def _events(file: _File, fit: ClockFit, origin_ns: int) -> list[Event]:
    titles = {k: v for chunk in file.chunks for k, v in chunk.meta["threads"].items()}
    events = []
    for chunk in file.chunks:
        table, names, details = chunk.tables["events"], chunk.meta["names"], chunk.meta["details"]
        times = (fit.correct(table[name], origin_ns).tolist() for name in ("start", "end"))
        columns = (table[name].tolist() for name in ("kind", "name", "thread", "detail"))
        for start, end, kind, name, thread, index in zip(*times, *columns):
            detail = details[index] if index >= 0 else {}
            args, host_start = detail.get("args", {}), start
            if kind in ON_DEVICE:
                host_start = float(fit.correct(np.array([args.pop("host")]), origin_ns)[0])
            title = f"{titles.get(str(thread), 'thread')} {thread * 2:#x}"
            keys = detail.get("keys", [])
            events.append(Event(start, end, kind, names[name], title, args, keys, host_start))
    return sorted(events[-(file.about["keep_last"] or len(events)) :], key=lambda e: e[0])
