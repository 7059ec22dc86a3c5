"""What `tune` prints, and the file with its best setting."""

import textwrap
from collections.abc import Callable

from bench.analysis.read.saved_run import settings_yaml
from bench.analysis.report import TuneReport
from bench.analysis.statistics import WIDEST
from bench.analysis.units import MISSING, duration, number, percent
from bench.analysis.verdicts.tuned import Interval, Row, Tuned
from bench.output import sweep_text
from bench.output.table import Table, paragraph
from bench.plan.search_space import OTHER_QUEUE
from bench.plan.settings import Point
from bench.plan.values import to_text

SERVER_HEADING = "To serve your own workers with it:"


def render(report: TuneReport, tuned: Tuned) -> tuple[str, str]:
    """The details, and the answer."""
    details = [table.text() for table in tables(report, tuned)]
    details.append("\n".join(paragraph(line, "  ") for line in reasons(tuned)))
    verdict = [*sweep_text.simulation_notes(report), *sweep_text.warnings(report), tuned.text]
    answer = [
        "\n".join(map(paragraph, verdict)),
        f"{title_of_best(report, tuned)}: {tuned.best_flags}",  # unwrapped, to be copied
        *([f"{SERVER_HEADING}\n{tuned.server_lines}"] if tuned.server_lines else []),
    ]
    return "\n\n".join(filter(None, details)), "\n\n".join(answer)


def title_of_best(report: TuneReport, tuned: Tuned) -> str:
    if not report.complete:
        return "Best trial so far"
    return "Best setting" if tuned.met else "Nearest setting"


def reasons(tuned: Tuned) -> list[str]:
    lines = [f"{'Limit' if tuned.met else 'Why'}: {tuned.why}"] if tuned.why else []
    return lines + [f"Caution: {caution}" for caution in tuned.cautions]


def tables(report: TuneReport, tuned: Tuned) -> list[Table]:
    if tuned.rows[0].control:
        return [_fleets(report, tuned)]
    return [table for table in (_trials(report, tuned), _finals(tuned)) if table.rows]


def best_yaml(report: TuneReport, tuned: Tuned) -> str:
    about = [tuned.text, *sweep_text.simulation_notes(report)]
    printable = "".join(c if c.isprintable() else " " for c in " ".join(about))
    comment = textwrap.fill(printable, 100, initial_indent="# ", subsequent_indent="# ")
    return f"{comment}\n{settings_yaml(report.run, tuned.best_point - 1)}"


def _trials(report: TuneReport, tuned: Tuned) -> Table:
    p99 = ["p99"] if "p99" in tuned.budget_s else []
    points = [report.run.plan.points[row.point - 1] for row in tuned.rows]
    names = [name for name in report.swept if len({getattr(p, name) for p in points}) > 1]
    rows = []
    for row, point in zip(tuned.rows, points):
        cells = [str(row.point), *(_value(point, name) for name in names)]
        cells += [number(row.rate), *_lag(row), duration(row.p95_s)]
        cells += [duration(row.p99_s)] if p99 else []
        is_plain = row.outcome == "kept" and not tuned.budget_s
        rows.append([*cells, number(row.mean_batch), "" if is_plain else row.outcome])
    rate, lag = _rate_headers(tuned)
    headers = ["trial", *names, rate, *lag, "p95", *p99, "batch", _last_header(tuned)]
    return Table("", headers, rows, 1 + len(names))


def _fleets(report: TuneReport, tuned: Tuned) -> Table:
    points = report.run.plan.points
    names = [n for n in report.swept if n not in ("in_flight", "duration_s", "episodes", "steps")]
    rows = []
    for row in [*tuned.rows, *tuned.finals]:
        point, control = points[row.point - 1], row.control
        assert control
        name = "held" if row in tuned.finals else str(row.point)
        figures = [
            percent(control.worst_starved_share),
            duration(control.ages_s[1]),
            number(row.mean_batch),
            *(duration(getattr(row, f"{limit}_s")) for limit in tuned.budget_s),
        ]
        rows.append(
            [name, *(_value(point, n) for n in names), f"{control.robots:,}", *figures, row.outcome]
        )
    headers = [
        "trial",
        *names,
        "robots",
        "worst robot",
        "age p95",
        "batch",
        *tuned.budget_s,
        "budget",
    ]
    return Table("", headers, rows, 1 + len(names))


def _rate_headers(tuned: Tuned) -> tuple[str, list[str]]:
    return ("trained/s", ["lag"]) if tuned.rows[0].trained_per_s else ("states/s", [])


def _lag(row: Row) -> list[str]:
    return [] if row.lag is None else [f"{row.lag:.1f}"]


def _last_header(tuned: Tuned) -> str:
    return "budget" if tuned.budget_s else ""


def _value(point: Point, name: str) -> str:
    return to_text(point.batch_limit() if name == "max_batch" else getattr(point, name))


def _finals(tuned: Tuned) -> Table:
    finals = {row.point for row in tuned.finals}
    rows = [
        [
            _name(row, tuned),
            number(row.rate),
            _interval(row.states_per_s_interval, number),
            *_lag(row),
            duration(row.p95_s),
            _interval(row.p95_interval_s, duration),
            _kept_in(row, tuned),
        ]
        for row in [*tuned.finals, *(row for row in tuned.rivals if row.point not in finals)]
    ]
    rate, lag = _rate_headers(tuned)
    headers = ["measured afresh", rate, "95% interval", *lag, "p95", "95% interval"]
    return Table("", [*headers, _last_header(tuned)], rows)


def _name(row: Row, tuned: Tuned) -> str:
    if row.rival == OTHER_QUEUE:
        return "training while playing" if tuned.best["train_queue"] == 0 else "taking turns"
    if row.rival:
        return row.rival + (" (best)" if row.point == tuned.best_point else "")
    roles = ["start"] if row.trial == 1 else []
    roles += [str(each.rival) for each in tuned.rivals if each.point == row.point]
    if row.point == tuned.best_point:
        roles.append("best" if tuned.met else "nearest")
    return f"trial {row.trial}" + (f" ({', '.join(roles)})" if roles else "")


def _kept_in(row: Row, tuned: Tuned) -> str:
    if row.outcome not in ("kept", "over"):
        return row.outcome
    return f"kept in {row.repeats - row.misses} of {row.repeats}" if tuned.budget_s else ""


def _interval(bounds: Interval, show: Callable[[float], str]) -> str:
    if not bounds:
        return MISSING
    return " to ".join(map(show, bounds)) if bounds[1] < WIDEST * bounds[0] else "too wide"
