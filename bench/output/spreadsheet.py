"""Text for a spreadsheet: a row for each point (`report --csv`), or for each event (`--events`)."""

import csv
import heapq
import io
import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from bench.analysis.read.recorded_columns import ON_DEVICE, iterations_of, kept_by
from bench.analysis.read.recordings import Event, Recording, Recordings
from bench.analysis.report import ResultsReport
from bench.analysis.result import SHARES, STAGES, ObserverTime, Result, emulation_of
from bench.analysis.statistics import PERCENTILES
from bench.analysis.units import MISSING
from bench.plan.changes import as_flags
from bench.plan.settings import SETTINGS
from bench.store import tables

_FIGURES = ("requests", "window_s", "requests_per_s", "states_per_s", "mean_batch")
# These keep their columns, and any other setting goes last, so a script may count columns.
_FIRST_SETTINGS = (
    "world_size",
    "observers",
    "agents",
    "transport",
    "batch",
    "max_batch",
    "max_wait_ms",
    "model",
    "state_size",
    "state_dtype",
    "nlayers",
    "out_features",
    "width",
    "device",
    "precision",
    "cuda_graphs",
    "threads",
    "think_ms",
    "think",
    "in_flight",
    "states_per_request",
    "rate",
    "arrivals",
    "env",
    "worker",
    "episodes",
    "steps",
    "duration_s",
    "warmup_s",
    "seed",
)
_LATER_SETTINGS = ("overlap", "compile", "model_method", "think_from")
_OBSERVERS = ObserverTime.__struct_fields__
_PLAIN_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,14})(\.[0-9]+)?")
_QUOTE = r"\u0022"
# For each table of a server's recording: its event's name, start, end and arguments.
_SERVER_EVENTS = {
    "requests": ("request", "sent", "received", ("model", "version", "states", "failed")),
    "served": ("received", "read", None, ("states",)),
    "batches": ("batch", "closed", "done", ("model", "version", "requests", "states", "failed")),
}


def render_csv(report: ResultsReport) -> str:
    rows = [_row(result) for result in report.results]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]])
    writer.writerows([_as_cell(value) for value in row.values()] for row in rows)
    return text.getvalue().removesuffix("\n")


def _row(result: Result) -> dict[str, object]:
    row: dict[str, object] = {"point": result.point}
    row |= result.values_of(_FIRST_SETTINGS)
    row |= {name: getattr(result, name) for name in _FIGURES}
    for who, latency in (("observer", result.observer_latency), ("agent", result.agent_latency)):
        row |= {f"{who}_p{p}_s": latency and getattr(latency, f"p{p}") for p in PERCENTILES}
    means, time = result.stages_s.means(), result.agent_time
    row |= {f"{name}_mean_s": means.get(name) for name in STAGES}
    row |= {f"{name}_share": time and getattr(time, name) for name in SHARES}
    observers, learner, control = result.observer_time, result.learner, result.control
    return row | {
        "resolved_transport": result.resolved.transport,
        "resolved_device": result.resolved.device,
        "resolved_device_name": result.resolved.device_name,
        "simulated": result.resolved.simulated,
        "findings": " ".join(finding.code for finding in result.findings),
        "observer_max_s": result.observer_latency and result.observer_latency.max,
        "changes": as_flags(result.findings[0].changes) if result.findings else "",
        "warnings": " ".join(result.warnings),
        **result.values_of(_LATER_SETTINGS),
        "emulated": " ".join(emulation_of([result])),
        **result.values_of(name for name, each in SETTINGS.items() if each.sweeps),
        **{f"observer_{name}_share": observers and getattr(observers, name) for name in _OBSERVERS},
        "trained_per_s": learner and learner.trained_per_s,
        "learner_busy_share": learner and learner.busy_share,
        "lag_mean": learner and learner.lag.mean,
        "update_pause_s": learner and learner.update_pause_s,
        "robots": control and control.robots,
        "starved_share": control and control.starved_share,
        "worst_starved_share": control and control.worst_starved_share,
        "action_age_p95_s": control and control.ages_s[1],
        "errors": result.errors,
        "invalid": result.invalid,
        "server_mean_s": result.server_s and result.server_s.mean,
    }


def _as_cell(value: Any) -> Any:
    """The value, with an apostrophe before text that a spreadsheet would take for more than text.

    It would run `=...` as a formula, read `10-20-10` as a date, and drop a leading quote.
    """
    if isinstance(value, str) and value and (value[0] in "=+-@\"'\t\r\n " or value[0].isdigit()):
        return f"'{value}"
    return value


def render_events(found: Recordings, skip: int) -> Iterator[str]:
    """A header, and then a tab-separated line for each event, in corrected order."""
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
    models = process.server.models if process.server else {}
    table = table[np.argsort(table[start], kind="stable")[skip:]]
    for at, row in zip(process.placement.correct(table[start], origin_ns), table):
        values = {each: int(row[each]) for each in shown if each != "failed" or row[each]}
        words = [_argument(n, models.get(v) if n == "model" else v) for n, v in values.items()]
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
    return text if text == MISSING or _PLAIN_NUMBER.fullmatch(text) else _as_cell(text)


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
