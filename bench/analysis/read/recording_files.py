"""Find the files of a recorded program's latest run, and read each process's chunks and tail."""

import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
from msgspec import structs

from bench.analysis.read.recorded_columns import ColumnBuilder
from bench.errors import BadInput
from bench.host.machine import usable_memory
from bench.store import chunks, tables, tail
from bench.store.archive import Archive
from bench.store.chunks import Chunk, ChunkHeader, RecordedProcess, ServerStamps
from bench.store.sizes import in_units

_MEMORY_FOR_A_BYTE = 3  # the least that the analysis needs for each byte of recordings
# `killed` is also a process that still runs. With `cut_short`, its last events may be missing.
Ending = Literal["stopped", "killed", "cut_short", "unknown"]
OnProgress = Callable[[str, float], None]  # takes a stage, and the share of it that is done


def unobserved(stage: str, share: float) -> None:
    pass


class ProcessFiles:
    """What has been read of one process's chunks and tail."""

    header: ChunkHeader  # the newest, without its names and details

    def __init__(self, path: Path) -> None:
        self.path, self.columns = path, ColumnBuilder(path)
        self.ending: Ending = "unknown"
        self.is_torn = False
        self.wall_readings: list[tuple[int, int]] = []  # the time of day, and the process's clock
        self.server_chunks: list[ServerStamps] = []
        self._probes: list[np.ndarray] = []
        self._saved_until: dict[int, int] = {}  # for each block of the tail

    @property
    def is_empty(self) -> bool:
        return not self._probes

    @property
    def probes(self) -> np.ndarray:
        return np.concatenate(self._probes)

    def add(self, chunk: Chunk) -> None:
        header = self.header = structs.replace(chunk.header, names=[], details=[])
        self.columns.add(chunk)
        self._probes.append(chunk.tables["probes"].copy())
        if server := header.server:
            own = {kind: chunk.tables[kind] for kind in tables.OF_A_SERVER}
            self.server_chunks.append(Archive(server, own))
        if header.flushed_wall_ns:
            self.wall_readings.append((header.flushed_wall_ns, header.flushed_ns))
        if header.from_tail:
            self._saved_until[header.from_tail[0]] = header.from_tail[1]
        if header.is_last is not None:
            self.ending = "stopped" if header.is_last else "cut_short"

    def add_tail(self, blocks: list[tail.SavedBlock]) -> None:
        """Adds the events that are in no chunk."""
        ending = self.ending
        for block in sorted(blocks, key=lambda block: block.header.number):
            first = self._saved_until.get(block.header.number, block.first_event)
            events, undecodable = tail.decode_events(block.data[first:])
            fields = RecordedProcess.__struct_fields__
            process = RecordedProcess(**{name: getattr(block.header, name) for name in fields})
            total = 0 if self.is_empty else self.header.total
            chunk = chunks.make_chunk(events, [], process, total + len(events) + undecodable)
            last_ns = process.started_ns if self.is_empty else self.header.flushed_ns
            header = structs.replace(
                chunk.header,
                flushed_ns=int(chunk.tables["events"]["end"].max(initial=last_ns)),
                flushed_wall_ns=None,
                threads=block.header.threads,
            )
            self.add(Archive(header, chunk.tables))
        if blocks and ending != "stopped":
            self.ending = "cut_short" if any(each.gap_follows for each in blocks) else "killed"


def read_files(folders: list[Path], notes: list[str], progress: OnProgress) -> list[ProcessFiles]:
    paths = _find(folders)
    everything = [file for own in paths.values() for file in own]
    _check_size(folders, everything)
    total, done = sum(map(size_of, everything)) or 1, 0

    def advance(size: int) -> None:
        nonlocal done
        done += size
        progress("reading the recordings", min(done / total, 1))

    found: dict[str, ProcessFiles] = {}
    for path, own in paths.items():
        file = _read(path, own, advance)
        if file.is_torn:
            notes.append(f"The last chunk of {path.name} is torn, and was skipped.")
        if not file.is_empty:
            # Of two copies of one recording, the later is the longer.
            other = found.get(file.header.id, file)
            found[file.header.id] = max(
                file, other, key=lambda f: (f.header.total, f.header.flushed_ns)
            )
    if not found:
        raise BadInput(f"{folders[0]} holds no whole chunk of a recording")
    files = sorted(found.values(), key=lambda f: (f.header.name, f.header.started_wall_ns))
    return _latest_run(files, notes)


def _check_size(folders: list[Path], files: list[Path]) -> None:
    """Refuse recordings whose analysis would not fit into this machine's memory."""
    size, most = sum(map(size_of, files)), usable_memory() // _MEMORY_FOR_A_BYTE
    if size > most:
        raise BadInput(
            f"the recordings in {', '.join(map(str, folders))} take {in_units(size)}, past the "
            f"limit of {in_units(most)}, a third of this machine's memory; report on fewer of "
            "their files or on a larger machine, or record with keep_last="
        )


def size_of(path: Path) -> int:
    """The bytes of a file, or of a folder's recordings; 0 on an error, which reading reports."""
    try:
        if path.is_dir():
            return sum(each.stat().st_size for each in path.rglob(f"*{chunks.SUFFIX}"))
        return path.stat().st_size
    except OSError:
        return 0


def _find(folders: list[Path]) -> dict[Path, list[Path]]:
    """Each process's files: its chunks, in parts or whole, and then the blocks of its tail."""
    paths: dict[Path, list[Path]] = {}
    for folder in folders:
        if not os.path.isdir(folder):
            raise BadInput(f"{folder} is no folder")
        own: dict[Path, list[Path]] = {}
        for path in sorted(folder.rglob(f"*{chunks.SUFFIX}"), key=chunks.part_of):
            own.setdefault(chunks.part_of(path)[0], []).append(path)
        for block in folder.rglob(f"*.[0-9]*{tail.SUFFIX}"):
            own.setdefault(block.with_suffix("").with_suffix(chunks.SUFFIX), []).append(block)
        if not own:
            raise BadInput(f"{folder} holds neither a run.json nor recordings{_hint(folder)}")
        paths |= sorted(own.items())
    return paths


def _hint(folder: Path) -> str:
    """TensorBoard's handler writes the profiler's traces into a folder."""
    trace = min(folder.glob("*.pt.trace.json*"), default=None)
    return f"; for a profiler's trace, name the file: {trace}" if trace else ""


def _read(path: Path, own: list[Path], advance: Callable[[int], None]) -> ProcessFiles:
    # The tail comes first: a program that still runs moves events from there into chunks.
    tails = [each for each in own if each.suffix == tail.SUFFIX]
    blocks = [block for block in map(tail.read_block, tails) if block]
    file = ProcessFiles(path)
    for part in [each for each in own if each not in tails] or [path]:
        # A server that still runs deletes its oldest parts, and a program may have only a tail.
        for chunk, size in chunks.read_chunks(part) if part.exists() or own == [part] else []:
            if chunk:
                file.add(chunk)
            file.is_torn = not chunk
            advance(size)
    file.add_tail(blocks)
    return file


def _latest_run(files: list[ProcessFiles], notes: list[str]) -> list[ProcessFiles]:
    """Leave out the files of an earlier run of the program into the same folder."""
    stale = _stale_paths(files)
    if stale:
        notes.append(f"{len(stale)} recording(s) of an earlier run of the program were left out.")
    return [file for file in files if file.path not in stale]


def _stale_paths(files: list[ProcessFiles]) -> set[Path]:
    """On each host, files that overlap in time are one run.

    A file is stale if a later run has a process of the same name. It is a restarted worker, and not
    stale, if its run probed the newest reference clock or both runs have the same parent process.
    """
    stale: set[Path] = set()
    listeners = [file.header for file in files if file.header.listens]
    latest = max(listeners, key=lambda header: header.started_wall_ns, default=None)
    reference_ns = latest.started_ns if latest else np.inf
    by_host = defaultdict(list)
    for file in sorted(files, key=lambda file: file.header.started_wall_ns):
        by_host[file.header.host].append(file)
    for own in by_host.values():
        runs = _overlapping(own)
        last_parents = {file.header.parent for file in runs[-1]}
        later: set[str] = set()
        for run in reversed(runs):
            names = {file.header.name for file in run}
            is_current = any((file.probes["reference"] >= reference_ns).any() for file in run)
            is_current |= all(f.header.parent and f.header.parent in last_parents for f in run)
            stale |= {file.path for file in run if names & later and not is_current}
            later |= names
    return stale


def _overlapping(files: list[ProcessFiles]) -> list[list[ProcessFiles]]:
    """Group files, given in the order of their start, into runs that overlap in time."""
    runs: list[list[ProcessFiles]] = []
    until_ns = 0
    for file in files:
        header = file.header
        if not runs or header.started_wall_ns > until_ns:
            runs.append([])
        runs[-1].append(file)
        until_ns = max(until_ns, header.started_wall_ns + header.flushed_ns - header.started_ns)
    return runs
