"""`report --events`: every recorded event as a line, in corrected order."""

import heapq
import json
import re
from collections.abc import Iterator

import numpy as np

from bench.analysis.read.recorded_columns import ON_DEVICE, iterations_of, kept_by
from bench.analysis.read.recordings import Event, Recording, Recordings
from bench.analysis.units import MISSING
from bench.output.spreadsheet import as_cell
from bench.store import tables

_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_QUOTE = r"\u0022"
# For each table of a server's recording: its event's name, start, end and arguments.
_SERVER_EVENTS = {
    "requests": ("request", "sent", "received", ("slot", "states")),
    "served": ("received", "read", None, ("slot",)),
    "batches": ("batch", "closed", "done", ("requests", "states")),
}


def render_events(found: Recordings, skip: int) -> Iterator[str]:
    """A header, and then a tab-separated line for each event."""
    yield "time_s\tprocess\titeration\tname\targuments"
    lines = [_lines(process, skip) for process in found.processes]
    for process in found.processes:
        for kind in _SERVER_EVENTS:
            if process.server and kind in process.server.tables:
                table = process.server.tables[kind]
                lines.append(_server_lines(process, kind, table, found.origin_ns, skip))
    for _, line in heapq.merge(*lines, key=lambda entry: entry[0]):
        yield line


def _lines(process: Recording, skip: int) -> Iterator[tuple[float, str]]:
    rows = np.flatnonzero(kept_by(skip, process.columns))
    iterations = [*process.vocabulary.iterations, MISSING]
    for event, iteration in zip(process.events_at(rows), iterations_of(process.columns)[rows]):
        yield _line(event.start, process.title, iterations[iteration], *_describe(event))


def _server_lines(
    process: Recording, kind: str, table: np.ndarray, origin_ns: int, skip: int
) -> Iterator[tuple[float, str]]:
    name, start, end, shown = _SERVER_EVENTS[kind]
    table = table[np.argsort(table[start], kind="stable")[skip:]]
    for at, row in zip(process.placement.correct(table[start], origin_ns), table):
        words = [f"{column}={row[column]}" for column in shown]
        if end:
            words.append(f"duration_us={(row[end] - row[start]) / 1e3:.1f}")
        yield _line(at, process.title, MISSING, name, " ".join(words))


def _line(at: float, *cells: str) -> tuple[float, str]:
    return at, "\t".join([f"{at / 1e9:.6f}", *map(_cell, cells)])


def _cell(text: str) -> str:
    """The text as a cell that a spreadsheet neither runs, converts nor joins with the next."""
    text = " ".join(text.split())
    if text.count('"') % 2:
        text = text.replace('"', _QUOTE)
    return text if text == MISSING or _PLAIN_NUMBER.fullmatch(text) else as_cell(text)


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
    return name, " ".join(_argument(key, value) for key, value in args.items())


def _argument(name: str, value: object) -> str:
    """The value is JSON, and the only quotes are those around its strings."""
    # Split at the escaped backslashes, after which a quote ends its string.
    parts = json.dumps(value, ensure_ascii=False).split(r"\\")
    text = r"\\".join(part.replace(r"\"", _QUOTE) for part in parts)
    return name.replace('"', _QUOTE) + "=" + text
