"""What `tune` prints, and the file with its best setting."""

import textwrap
from collections.abc import Callable

from bench.analysis.read.saved_run import settings_yaml
from bench.analysis.report import TuneReport
from bench.analysis.units import MISSING, duration, number
from bench.analysis.verdicts.tuned import Interval, Row, Tuned
from bench.output import sweep_text
from bench.output.table import Table, paragraph
from bench.plan.settings import Point
from bench.plan.values import to_text

SERVER_HEADING = "To serve your own workers with it:"


def render(report: TuneReport, tuned: Tuned) -> str:
    above = [tuned.text, *sweep_text.warnings(report), *sweep_text.simulation_notes(report)]
    return "\n\n".join(
        [
            "\n".join(map(paragraph, above)),
            *(table.text() for table in tables(report, tuned)),
            "\n".join(paragraph(line, "  ") for line in reasons(tuned)),
            f"{title_of_best(report, tuned)}: {tuned.best_flags}",  # unwrapped, to be copied
            *([f"{SERVER_HEADING}\n{tuned.server_lines}"] if tuned.server_lines else []),
        ]
    )


def title_of_best(report: TuneReport, tuned: Tuned) -> str:
    if not report.complete:
        return "Best trial so far"
    return "Best setting" if tuned.met else "Nearest setting"


def reasons(tuned: Tuned) -> list[str]:
    lines = [f"{'Limit' if tuned.met else 'Why'}: {tuned.why}"] if tuned.why else []
    return lines + [f"Caution: {caution}" for caution in tuned.cautions]


def tables(report: TuneReport, tuned: Tuned) -> list[Table]:
    return [table for table in (_trials(report, tuned), _finals(tuned)) if table.rows]


def best_yaml(report: TuneReport, tuned: Tuned) -> str:
    about = [tuned.text, *sweep_text.simulation_notes(report)]
    printable = "".join(c if c.isprintable() else " " for c in " ".join(about))
    comment = textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")
    return f"{comment}\n{settings_yaml(report.run, tuned.best_point - 1)}"


def _trials(report: TuneReport, tuned: Tuned) -> Table:
    p99 = ["p99"] if "p99" in tuned.budget_s else []
    rows = []
    for row in tuned.rows:
        point = report.run.plan.points[row.point - 1]
        cells = [str(row.point), *(_value(point, name) for name in report.swept)]
        cells += [number(row.states_per_s), duration(row.p95_s)]
        cells += [duration(row.p99_s)] if p99 else []
        is_plain = row.outcome == "kept" and not tuned.budget_s
        rows.append([*cells, number(row.mean_batch), "" if is_plain else row.outcome])
    headers = ["trial", *report.swept, "states/s", "p95", *p99, "batch", _last_header(tuned)]
    return Table("", headers, rows, 1 + len(report.swept))


def _last_header(tuned: Tuned) -> str:
    return "budget" if tuned.budget_s else ""


def _value(point: Point, name: str) -> str:
    return to_text(point.batch_limit() if name == "max_batch" else getattr(point, name))


def _finals(tuned: Tuned) -> Table:
    rows = [
        [
            _name(row, tuned),
            number(row.states_per_s),
            _interval(row.states_per_s_interval, number),
            duration(row.p95_s),
            _interval(row.p95_interval_s, duration),
            _kept_in(row, tuned),
        ]
        for row in tuned.finals
    ]
    headers = ["measured afresh", "states/s", "95% interval", "p95", "95% interval"]
    return Table("", [*headers, _last_header(tuned)], rows)


def _name(row: Row, tuned: Tuned) -> str:
    roles = ["start"] if row.trial == 1 else []
    if row.point == tuned.best_point:
        roles.append("best" if tuned.met else "nearest")
    return f"trial {row.trial}" + (f" ({', '.join(roles)})" if roles else "")


def _kept_in(row: Row, tuned: Tuned) -> str:
    if row.outcome not in ("kept", "over"):
        return row.outcome
    return f"kept in {row.repeats - row.misses} of {row.repeats}" if tuned.budget_s else ""


def _interval(bounds: Interval, show: Callable[[float], str]) -> str:
    return " to ".join(map(show, bounds)) if bounds else MISSING
