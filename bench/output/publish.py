"""Which files each kind of report has, and its text for the terminal."""

import json
import shlex
from pathlib import Path

from bench.analysis.report import Report
from bench.analysis.verdicts.forward import curve_of
from bench.output import sweep_text, verdict_text
from bench.output.html import render_html
from bench.output.trace import render_trace
from bench.store.folder import write_atomically

CURVE = "curve.yaml"


def render_json(report: Report) -> str:
    return json.dumps(report.content, indent=1, allow_nan=False)


def write_files(report: Report, folder: Path, copy: Path | None = None) -> str:
    """Returns lines that say where they are. `copy` is a second place for the JSON."""
    command, text = report.content["command"], render_json(report) + "\n"
    write_atomically(folder / "report.json", text)
    lines = [f"JSON:   {folder / 'report.json'}" + (f" and {copy}" if copy else "")]
    if command == "forward":
        write_atomically(folder / CURVE, curve_of(report.content).to_yaml())
        lines.append(f"Curve:  --device {shlex.quote(f'sim:{folder / CURVE}')} replays it")
    elif command != "compare" and report.results:
        write_atomically(folder / "trace.json", render_trace(report))
        write_atomically(folder / "report.html", render_html(report))
        lines.append(f"Report: {folder / 'report.html'}")
        lines.append(f"Trace:  {folder / 'trace.json'} (open it at https://ui.perfetto.dev)")
    if copy:
        write_atomically(copy, text)
    return "\n".join(lines)


def render_text(report: Report) -> str:
    content = report.content
    if content["command"] == "forward":
        return verdict_text.render_forward(content)
    if content["command"] == "compare":
        return verdict_text.render_comparison(content)
    if content.get("advice"):
        warning = [] if content["complete"] else sweep_text.conditions(content)[:1]
        return "\n\n".join([*warning, verdict_text.render_advice(content["advice"])])
    return sweep_text.render(content)
