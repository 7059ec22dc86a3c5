"""Which files each kind of report has, and its text for the terminal."""

import shlex
from pathlib import Path

from bench.analysis.report import (
    AdviceReport,
    ComparisonReport,
    ForwardReport,
    Report,
    ResultsReport,
    TuneReport,
)
from bench.output import comparison_text, sweep_text, tune_text, verdict_text
from bench.output.html import render_html
from bench.output.report_json import render_json
from bench.output.table import paragraph
from bench.output.trace import render_trace
from bench.plan.curve import curve_to_yaml
from bench.store.files import write_atomically

CURVE = "curve.yaml"


def write_files(report: Report, folder: Path, copy: Path | None = None) -> str:
    """Returns lines that say where they are. `copy` is a second place for the JSON."""
    text = render_json(report) + "\n"
    write_atomically(folder / "report.json", text)
    lines = [f"JSON:   {folder / 'report.json'}" + (f" and {copy}" if copy else "")]
    if isinstance(report, ForwardReport):
        write_atomically(folder / CURVE, curve_to_yaml(report.curve))
        lines.append(f"Curve:  --device {shlex.quote(f'sim:{folder / CURVE}')} replays it")
    elif isinstance(report, ResultsReport) and report.results:
        write_atomically(folder / "trace.json", render_trace(report))
        write_atomically(folder / "report.html", render_html(report))
        lines.append(f"Report: {folder / 'report.html'}")
        lines.append(f"Trace:  {folder / 'trace.json'} (open it at https://ui.perfetto.dev)")
    if isinstance(report, TuneReport) and report.tuned:
        best = report.run.folder.best_path
        write_atomically(best, tune_text.best_yaml(report, report.tuned))
        lines.append(f"Config: --config {shlex.quote(str(best))} repeats that setting")
    if copy:
        write_atomically(copy, text)
    return "\n".join(lines)


def render_text(report: Report) -> str:
    if isinstance(report, ForwardReport):
        return verdict_text.render_forward(report)
    if isinstance(report, ComparisonReport):
        return comparison_text.render_comparison(report.comparison)
    if isinstance(report, AdviceReport) and report.advice:
        warnings = [paragraph(line) for line in sweep_text.warnings(report)]
        return "\n\n".join([verdict_text.render_advice(report.advice), *warnings])
    if isinstance(report, TuneReport) and report.tuned:
        return tune_text.render(report, report.tuned)
    return sweep_text.render(report)
