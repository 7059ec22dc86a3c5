"""What `forward`, `advise` and `compare` print."""

import re
from collections.abc import Callable

from bench.analysis.report import ForwardReport
from bench.analysis.statistics import WIDEST
from bench.analysis.units import MISSING, duration, number
from bench.analysis.verdicts.advice import Advice
from bench.analysis.verdicts.compare import Change, Comparison
from bench.output.table import Table, paragraph

SERVER_HEADING = "To start that server:"
_COMPARISON_HEADERS = ["point", "metric", "old", "new", "change", "interval", "verdict"]
Quote = Callable[[str], str]  # makes users' own text safe to show


def render_forward(report: ForwardReport) -> tuple[str, str]:
    """The details, and the answer."""
    found = report.verdict
    keys = ("us_per_call", "us_per_state", "speedup", "served_us", "served_us_per_state")
    rows = [
        [f"{row.batch_size:,}", *(number(getattr(row, key)) for key in keys), number(row.host_us)]
        for row in found.rows
    ]
    headers = [
        "batch",
        "us/call",
        "us/state",
        "speed-up",
        "served us/call",
        "served us/state",
        "host us/call",
    ]
    parts = [Table(found.name, headers, rows, 0).text()]
    if found.out_of_memory_at:
        parts.append(f"Out of memory at batch {found.out_of_memory_at:,}; the table ends there.")
    elif found.too_slow_at:
        size = found.too_slow_at
        parts.append(f"The table ends before batch {size:,}, which needs a higher --timeout_s.")
    elif not report.complete:
        parts.append("INCOMPLETE: the larger sizes were not timed.")
    remarks = [*found.notes, *(f"WARNING: {warning}" for warning in found.warnings)]
    return "\n\n".join(parts), "\n\n".join(map(paragraph, [*remarks, found.text]))


def advice_tables(advice: Advice) -> list[Table]:
    has_learner = any(row.trained_per_s for row in advice.rows)
    headers = ["the model runs", "you change", "trained/s" if has_learner else "states/s", "ratio"]
    headers += ["interval", "lag" if has_learner else "batch", "runs", "loop"]
    rows = []
    for row in advice.rows:
        cells = [
            row.setup,
            row.change,
            number(row.rate),
            number(row.ratio),
            _interval(row.interval),
        ]
        cells.append(number(row.mean_batch) if row.lag is None else f"{row.lag:.1f}")
        rows.append([*cells, str(row.repeats), number(row.loop_ratio)])
    columns = len(headers) - (not any(row.loop_ratio for row in advice.rows))
    title = f"With {advice.observers} workers" if advice.by_observers else ""
    table = Table(title, headers[:columns], [row[:columns] for row in rows], 2)
    return [table, _observers_table(advice)] if advice.by_observers else [table]


def _observers_table(advice: Advice) -> Table:
    rows = []
    for each in [*advice.by_observers, advice]:
        by_point = {row.point: row for row in each.rows}
        server, best = by_point[each.server], by_point[each.best]
        figures = [number(best.rate), number(server.ratio), _interval(server.interval)]
        verdict = "is unknown" if each.verdict == "unknown" else server.outcome
        rows.append([str(each.observers), verdict, best.setup, *figures])
    headers = ["workers", "a server", "best row", "its rate", "best server", "interval"]
    return Table("For each number of workers", headers, rows, 3)


def _interval(bounds: tuple[float, float] | None) -> str:
    if not bounds:
        return MISSING
    return "-".join(map(number, bounds)) if bounds[1] < WIDEST * bounds[0] else "too wide"


def advice_reasons(advice: Advice) -> list[str]:
    reasons = [f"Why: {advice.why}", f"Assumed: {advice.assumed}"]
    if advice.caution:
        reasons.append(f"Caution, for at least one row: {advice.caution}")
    return [*reasons, f"Not measured: {'; '.join(advice.not_measured)}."]


def title_of_best(advice: Advice) -> str:
    return "Recommended setting" if advice.is_decided else "Best setting so far"


def render_advice(advice: Advice, warnings: list[str]) -> tuple[str, str]:
    """The details, and the answer."""
    reasons = "\n".join(paragraph(reason, "  ") for reason in advice_reasons(advice))
    answer = [*map(paragraph, [*warnings, advice.text])]
    answer.append(f"{title_of_best(advice)}: {advice.best_flags}")  # unwrapped, to be copied
    if advice.recommends_server:
        answer.append(f"{SERVER_HEADING}\n{advice.server_lines}")
    details = [*(table.text() for table in advice_tables(advice)), reasons]
    return "\n\n".join(details), "\n\n".join(answer)


def render_comparison(comparison: Comparison) -> tuple[str, str]:
    """The details, and the answer."""
    notes = "\n".join(paragraph(note, "  ") for note in _comparison_notes(comparison, str))
    table = Table("", _COMPARISON_HEADERS, _comparison_rows(comparison, str), 2)
    return "\n\n".join(filter(None, [table.text(), notes])), paragraph(comparison.text)


def render_markdown(comparison: Comparison) -> str:
    text = comparison.text
    for label in sorted({point.label for point in comparison.points}, key=len, reverse=True):
        if f"At {label}, " in text:
            text = text.replace(f"At {label}, ", f"At {_code(label)}, ")
            break
    verdict, _, rest = text.partition(":")
    # A table is cut at its bars before anything else is read, even inside code.
    rows = _comparison_rows(comparison, lambda label: _code(label).replace("|", "\\|"))
    notes = "\n".join(f"- {note}" for note in _comparison_notes(comparison, _code))
    table = Table("", _COMPARISON_HEADERS, rows, 2).markdown()
    return "\n\n".join(filter(None, [f"**{verdict}**:{rest}", table, notes]))


def _code(text: str) -> str:
    """Only as code is text safe from markup, links, mentions and emoji alike."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _comparison_rows(comparison: Comparison, quote: Quote) -> list[list[str]]:
    rows = []
    for point in comparison.points:
        rows.append([quote(point.label), "requests/s", *_cells(point.requests_per_s, number)])
        rows.append([quote(point.label), "p95", *_cells(point.observer_p95_s, duration)])
        if moving := point.moving_share:
            rows.append(
                [quote(point.label), "ticks with an action", *_cells(moving, "{:.1%}".format)]
            )
    return rows


def _cells(change: Change, show: Callable[[float], str]) -> list[str]:
    interval = " to ".join(f"{bound - 1:+.0%}" for bound in change.interval or [])
    by = f"{change.ratio - 1:+.1%}"
    return [show(change.old), show(change.new), by, interval or MISSING, change.verdict]


def _comparison_notes(comparison: Comparison, quote: Quote) -> list[str]:
    notes = [f"Simulated device: {quote(name)}." for name in comparison.simulated]
    notes += comparison.emulated
    notes += [f"Warning: {quote(warning)}" for warning in comparison.warnings]
    for point in comparison.points:
        is_in_the_verdict = len(comparison.points) == 1 and comparison.verdict == "regression"
        is_ok = all(change.verdict == "ok" for change in point.changes)
        if (grew := point.grew) and not (is_ok or is_in_the_verdict):
            notes.append(
                f"At {quote(point.label)}, {grew.stage} grew from {duration(grew.old_s)} to "
                f"{duration(grew.new_s)}."
            )
    notes += [f"Differs: {quote(difference)}" for difference in comparison.differences]
    return notes + [f"Not compared: {quote(label)}" for label in comparison.unmatched]
