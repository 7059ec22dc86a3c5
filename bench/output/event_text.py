"""`report --events`: every recorded event as a line, in corrected order."""

import heapq
import json
from collections.abc import Iterator

import numpy as np

from bench.analysis.read.iterations import iterations_of, kept_by
from bench.analysis.read.recorded_columns import ON_DEVICE
from bench.analysis.read.recordings import Event, Recording, Recordings
from bench.analysis.units import MISSING
from bench.store import tables


def render_events(found: Recordings, skip: int) -> Iterator[str]:
    """Columns are set apart by tabs."""
    yield "time_s\tprocess\titeration\tname\targuments"
    for _, line in heapq.merge(*(_lines(process, skip) for process in found.processes)):
        yield line


def _lines(process: Recording, skip: int) -> Iterator[tuple[float, str]]:
    name = process.name if process.fit else f"{process.name} (uncorrected)"
    rows = np.flatnonzero(kept_by(skip, process.columns))
    iterations = [*process.vocabulary.iterations, MISSING]
    for event, iteration in zip(process.events_at(rows), iterations_of(process.columns)[rows]):
        cells = [f"{event.start / 1e9:.6f}", name, iterations[iteration], *_describe(event)]
        yield event.start, "\t".join(" ".join(cell.split()) for cell in cells)


def _describe(event: Event) -> tuple[str, str]:
    name, args = event.name, {k: v for k, v in event.args.items() if k != "iteration"}
    if event.kind in ON_DEVICE:
        name += f" [{event.args['device']}]"
    if event.kind in (tables.REQUEST, tables.RECEIVED):
        name, args["key"] = "request" if event.kind == tables.REQUEST else "received", event.name
    if event.keys:
        args["keys"] = list(event.keys)
    if event.kind == tables.IDLE_SPAN:
        args["idle"] = True
    if event.kind not in (tables.MARK, tables.RECEIVED):
        args["duration_us"] = round((event.end - event.start) / 1e3, 1)
    return name, " ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in args.items())
