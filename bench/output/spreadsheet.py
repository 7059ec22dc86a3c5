"""`report --csv`: one row for each point."""

import csv
import io
from typing import Any

from bench.analysis.report import ResultsReport
from bench.analysis.result import SHARES, STAGES, Result, emulation_of
from bench.analysis.statistics import PERCENTILES
from bench.plan.changes import as_flags
from bench.plan.settings import SETTINGS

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


def render_csv(report: ResultsReport) -> str:
    rows = [_row(result) for result in report.results]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]])
    writer.writerows([as_cell(value) for value in row.values()] for row in rows)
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
    }


def as_cell(value: Any) -> Any:
    """The value, with an apostrophe before text that a spreadsheet would take for more than text.

    It would run `=...` as a formula, read `10-20-10` as a date, and drop a leading quote.
    """
    if isinstance(value, str) and value and (value[0] in "=+-@\"'\t\r\n " or value[0].isdigit()):
        return f"'{value}"
    return value
