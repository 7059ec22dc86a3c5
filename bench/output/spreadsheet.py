"""`report --csv`: one row for each point."""

import csv
import io
from typing import Any

from bench.analysis.metrics.agent_time import SHARES
from bench.analysis.metrics.stages import STAGES
from bench.analysis.metrics.summary import AGENT_LATENCY, OBSERVER_LATENCY
from bench.analysis.statistics import PERCENTILES
from bench.plan.settings import SETTINGS

_FIGURES = ("requests", "window_s", "requests_per_s", "states_per_s", "mean_batch")


def render_csv(content: dict[str, Any]) -> str:
    rows = [_row(content, result) for result in content["benchmark_results"]]
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerows([list(row) for row in rows[:1]])
    writer.writerows([_cell(value) for value in row.values()] for row in rows)
    return text.getvalue().removesuffix("\n")


def _row(content: dict[str, Any], result: dict[str, Any]) -> dict[str, Any]:
    values = content | result
    row = {"point": result["point"]}
    row |= {name: values[name] for name, each in SETTINGS.items() if each.sweeps and name in values}
    row |= {name: result[name] for name in _FIGURES}
    for who, metric in (("observer", OBSERVER_LATENCY), ("agent", AGENT_LATENCY)):
        row |= {f"{who}_p{p}_s": (result[metric] or {}).get(f"p{p}") for p in PERCENTILES}
    row |= {f"{name}_mean_s": (result["stages_s"][name] or {}).get("mean") for name in STAGES}
    row |= {f"{name}_share": (result["agent_time"] or {}).get(name) for name in SHARES}
    resolved = result["resolved"]
    row |= {f"resolved_{name}": resolved[name] for name in ("transport", "device", "device_name")}
    findings = " ".join(finding["code"] for finding in result["findings"])
    return row | {"simulated": resolved["simulated"], "findings": findings}


def _cell(value: Any) -> Any:
    """A spreadsheet would run `=...` as a formula, and read `10-20-10` as a date."""
    if isinstance(value, str) and value and (value[0] in "=+-@\t\r\n " or value[0].isdigit()):
        return f"'{value}"
    return value
