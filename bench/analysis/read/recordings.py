"""Read the recordings of a user's program, and put them on one clock."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.analysis.read.events import rows_by
from bench.analysis.read.recorded_columns import Recorded, Vocabulary
from bench.analysis.read.recording_files import (
    Ending,
    OnProgress,
    ProcessFiles,
    read_files,
    unobserved,
)
from bench.analysis.read.server_tables import ServerTables, with_clients
from bench.errors import BadInput
from bench.store.chunks import Arguments, ChunkHeader
from bench.store.clock_fit import ClockFit, fit_clock

_UNPACKED_AT_ONCE = 50_000  # events


class Event(NamedTuple):
    """One row with its texts, for showing it. The statistics use the columns."""

    start: float
    end: float
    kind: int
    name: str  # for a request or a receipt, its key
    thread: str
    args: Arguments
    keys: tuple[str, ...]  # a batch's
    host_start: float  # differs from `start` for an event on a device


@dataclass(frozen=True, eq=False, kw_only=True)
class Recording:
    name: str
    header: ChunkHeader
    columns: Recorded  # by their start
    vocabulary: Vocabulary
    server: ServerTables | None  # for a `bench.Server`'s agent or client
    dropped: int
    ending: Ending
    fit: ClockFit | None  # None if uncorrected
    placement: ClockFit  # the fit, or else a guess from the time of day
    bound_ns: int
    wall_readings: list[tuple[int, int]]  # the time of day, and its own clock at that moment

    @property
    def title(self) -> str:
        return self.name if self.fit else f"{self.name} (uncorrected)"

    @property
    def events(self) -> list[Event]:
        return list(self.events_at(np.arange(len(self.columns))))

    def events_at(self, rows: np.ndarray) -> Iterator[Event]:
        for first in range(0, len(rows), _UNPACKED_AT_ONCE):
            own = self.columns.take(rows[first : first + _UNPACKED_AT_ONCE])
            events: dict[int, Event] = {}
            for chunk, indexes in rows_by(own.chunk):
                events |= zip(indexes.tolist(), self._unpack(chunk, own.take(indexes)))
            yield from (events[index] for index in range(len(own)))

    def _unpack(self, chunk: int, rows: Recorded) -> Iterator[Event]:
        names, all_args, all_keys = self.vocabulary.texts_of(chunk)
        times = (rows.start, rows.end, rows.host_start)
        columns = (*times, rows.kind, rows.thread, rows.text, rows.detail)
        for start, end, host_start, kind, thread, text, detail in zip(
            *(column.tolist() for column in columns)
        ):
            args, keys = (all_args[detail], all_keys[detail]) if detail >= 0 else (None, ())
            title = self.vocabulary.threads[thread]
            yield Event(start, end, kind, names[text], title, args or {}, keys, host_start)


@dataclass(frozen=True)
class Recordings:
    processes: list[Recording]
    origin_ns: int  # on the reference clock; all times count from there
    wall_ns: int
    notes: list[str]


def read_recordings(folders: list[Path], progress: OnProgress = unobserved) -> Recordings:
    notes: list[str] = []
    sources: list[tuple[ProcessFiles, ServerTables | None]] = []
    for file in read_files(folders, notes, progress):
        sources += with_clients(file) if file.server_chunks else [(file, None)]
    files, servers = [file for file, _ in sources], [server for _, server in sources]
    fits = _fit_clocks(files)
    placed = [fit or _by_wall_clock(file, files, fits) for file, fit in zip(files, fits)]
    origin_ns, wall_ns = min(
        (int(fit.correct(np.array([f.header.started_ns]), 0)[0]), f.header.started_wall_ns)
        for f, fit in zip(files, placed)
    )
    processes = [
        _recording(*each, origin_ns)
        for each in zip(files, servers, _distinct_names(files), fits, placed)
    ]
    return Recordings(processes, origin_ns, wall_ns, notes + _what_is_missing(processes))


def _distinct_names(files: list[ProcessFiles]) -> list[str]:
    uses = Counter(file.header.name for file in files)
    names: dict[str, None] = {}
    for header in (file.header for file in files):
        name = header.name
        if uses[name] > 1:
            name += f" ({header.host}:{header.pid})"
        names[f"{name} {header.id}" if name in names else name] = None
    return list(names)


def _recording(
    file: ProcessFiles,
    server: ServerTables | None,
    name: str,
    fit: ClockFit | None,
    placement: ClockFit,
    origin_ns: int,
) -> Recording:
    header = file.header
    columns, vocabulary = file.columns.finish()
    first_kept = max(len(columns["start"]) - header.keep_last, 0) if header.keep_last else 0
    stamps = columns["start"][first_kept:]
    order = first_kept + np.argsort(stamps, kind="stable")
    if server and "requests" in server.tables:
        stamps = server.tables["requests"]["sent"]
    extent = (int(stamps.min()), int(stamps.max())) if len(stamps) else (header.flushed_ns,) * 2
    del stamps
    is_on_host = np.array_equal(columns["host_start"], columns["start"])
    for title in columns:  # one at a time, to keep the peak of memory low
        if title == "host_start" and is_on_host:
            columns[title] = columns["start"]
        elif title in ("start", "end", "host_start"):
            columns[title] = placement.correct(columns[title][order], origin_ns)
        else:
            columns[title] = columns[title][order]
    return Recording(
        name=name,
        header=header,
        columns=Recorded(**columns),
        vocabulary=vocabulary,
        server=server,
        dropped=max(header.total - len(order), 0),
        ending=file.ending,
        fit=fit,
        placement=placement,
        bound_ns=fit.bound_over(extent[0], extent[1]) if fit else 0,
        wall_readings=[(header.started_wall_ns, header.started_ns), *file.wall_readings],
    )


def _what_is_missing(processes: list[Recording]) -> list[str]:
    def named(ending: Ending) -> str:
        counts = Counter(each.header.name for each in processes if each.ending == ending)
        names = [name if n == 1 else f"{name} ({n:,} processes)" for name, n in counts.items()]
        return ", ".join(names[:5]) + (f" and {len(names) - 5:,} more" if len(names) > 5 else "")

    notes = [
        f"{each.name} dropped {each.dropped:,} of its {each.header.total:,} events."
        for each in processes
        if each.dropped and not each.server  # an agent says what it has lost in batches
    ]
    if names := named("killed"):
        notes.append(
            f"Killed or still running: {names}. All finished events are here, but a span that was "
            "still open is missing, as is a GPU's time for the last second."
        )
    if names := named("cut_short"):
        notes.append(
            f"The last events of {names} may be missing: the process was killed, is still "
            "running, or could not write. `bench.timeline` keeps such events in .tail files, so "
            "copy those too. A bench.Server writes none."
        )
    return notes


def _fit_clocks(files: list[ProcessFiles]) -> list[ClockFit | None]:
    """Each process's fit: from its own probes, or else from another process on its host."""
    reference_hosts = {file.header.clock_host for file in files if file.header.listens}
    if len(reference_hosts) > 1:
        raise BadInput("processes on several hosts used `listen`; only one can be the reference")
    if not reference_hosts and not any(len(file.probes) for file in files):
        reference_hosts = {files[0].header.clock_host}
    own = [
        fit_clock(file.probes, file.header.clock_host in reference_hosts)
        if len(file.probes)
        else None
        for file in files
    ]
    of_host = {file.header.clock_host: fit for file, fit in zip(files, own) if fit}
    of_host |= dict.fromkeys(reference_hosts, ClockFit())
    return [fit or of_host.get(file.header.clock_host) for file, fit in zip(files, own)]


def _by_wall_clock(
    file: ProcessFiles, files: list[ProcessFiles], fits: list[ClockFit | None]
) -> ClockFit:
    def ahead_of_wall(each: ProcessFiles) -> int:
        return int(each.header.started_ns - each.header.started_wall_ns)

    known, fit = next((other, fit) for other, fit in zip(files, fits) if fit)
    first = next(f for f in files if f.header.clock_host == file.header.clock_host)
    offset_ns = ahead_of_wall(first) - ahead_of_wall(known) + fit.offsets_ns[0]
    return replace(ClockFit(), offsets_ns=(offset_ns,))
