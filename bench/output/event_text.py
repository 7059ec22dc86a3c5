"""`report --events`: every recorded event as a line, in corrected order."""

import heapq
import json
from collections.abc import Iterator

from bench.analysis.read.iterations import number, title_of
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
    for event, (iteration, is_kept) in zip(process.events, number(process.events, skip)):
        if is_kept:
            cells = [f"{event.start / 1e9:.6f}", name, iteration or MISSING, *_describe(event)]
            yield event.start, "\t".join(" ".join(cell.split()) for cell in cells)


def _describe(event: Event) -> tuple[str, str]:
    name, args = title_of(event), {k: v for k, v in event.args.items() if k != "iteration"}
    if event.kind in (tables.REQUEST, tables.RECEIVED):
        name, args["key"] = "request" if event.kind == tables.REQUEST else "received", event.name
    if event.keys:
        args["keys"] = list(event.keys)
    if event.kind == tables.IDLE_SPAN:
        args["idle"] = True
    if event.kind not in (tables.MARK, tables.RECEIVED):
        args["duration_us"] = round((event.end - event.start) / 1e3, 1)
    return name, " ".join(f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in args.items())
