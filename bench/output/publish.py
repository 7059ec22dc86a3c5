"""Which files each kind of report has, and its text for the terminal."""

import contextlib
import os
import shlex
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from bench.analysis.read.saved_run import BEST, is_provisional
from bench.analysis.report import (
    AdviceReport,
    ComparisonReport,
    ForwardReport,
    Report,
    ResultsReport,
    TuneReport,
)
from bench.host.streams import say_on_stderr
from bench.output import sweep_text, tune_text, verdict_text
from bench.output.html import render_html
from bench.output.report_json import render_json
from bench.output.trace import render_trace
from bench.plan.curve import curve_to_yaml
from bench.store.curve import Curve
from bench.store.files import write_atomically
from bench.store.outputs import REPORT_FILES, Copy, is_report, place, read_yaml

CURVE = "curve.yaml"


def write_files(report: Report, folder: Path, copy: Copy | None = None) -> str:
    """Write the outputs, and return lines that say where they are."""
    text = render_json(report) + "\n"
    has_results = isinstance(report, ResultsReport) and report.results
    paths = place(folder, REPORT_FILES if has_results else {"report.json": is_report})
    _write(paths["report.json"], text)
    lines = [f"JSON:   {paths['report.json']}"]
    if isinstance(report, ForwardReport):
        paths |= place(folder, {CURVE: partial(_is_curve_of, report)})
        if not paths[CURVE].exists():
            _write(paths[CURVE], curve_to_yaml(report.curve))
        lines.append(f"Curve:  --device {shlex.quote(f'sim:{paths[CURVE]}')} replays it")
    elif isinstance(report, ResultsReport) and report.results:
        _write(paths["trace.json"], render_trace(report))
        _write(paths["report.html"], render_html(report))
        lines.append(f"Report: {paths['report.html']}")
        lines.append(f"Trace:  {paths['trace.json']} (open it at https://ui.perfetto.dev)")
    if isinstance(report, TuneReport) and report.tuned and (best := report.best_path):
        paths[BEST] = best
        if not best.exists() or is_provisional(best):
            _write(best, tune_text.best_yaml(report, report.tuned))
        lines.append(f"Config: --config {shlex.quote(str(best))} repeats that setting")
    if copy:
        lines[0] += f" and {_write_copy(copy, text)}"
    overwritten = os.path.realpath(copy.path) if copy and copy.is_named else None
    for name, path in paths.items():
        if os.path.realpath(folder / name) != overwritten:
            _warn_if_taken(folder / name, path)
    return "\n".join(lines)


def _write_copy(copy: Copy, text: str) -> Path:
    path = copy.path
    if not copy.is_named:
        path = place(path.parent, {path.name: is_report})[path.name]
    _write(path, text)
    _warn_if_taken(copy.path, path)
    return path


def _write(path: Path, content: str | Iterable[str]) -> None:
    with contextlib.suppress(OSError):  # writing into it gives the error
        path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content)


def _warn_if_taken(usual: Path, written: Path) -> None:
    """On stderr, where it is also seen with --json or --csv."""
    if written != usual and os.path.lexists(usual):
        say_on_stderr(
            f"warning: {usual} is left alone, since actorbench did not write it or it was "
            f"changed; the output is {written}"
        )


def _is_curve_of(report: ForwardReport, path: Path) -> bool:
    curves = [report.curve]
    if report.run.header.versions.actorbench == "0.1.0":  # which did not name the model
        curves.append(Curve(report.curve.name, report.curve.sizes, report.curve.forward_us))
    return read_yaml(path)[1] in [curve_to_yaml(curve).splitlines() for curve in curves]


def render_text(report: Report, where: str = "", is_verbose: bool = False) -> str:
    """The answer comes last, where a terminal leaves it in view. `where` names the files."""
    if isinstance(report, ForwardReport):
        details, answer = verdict_text.render_forward(report)
    elif isinstance(report, ComparisonReport):
        details, answer = verdict_text.render_comparison(report.comparison)
    elif isinstance(report, AdviceReport) and report.advice:
        details, answer = verdict_text.render_advice(report.advice, sweep_text.warnings(report))
    elif isinstance(report, TuneReport) and report.tuned:
        details, answer = tune_text.render(report, report.tuned)
    else:
        details, answer = sweep_text.render(report, is_verbose)
    return "\n\n".join(filter(None, [details, where, answer]))
