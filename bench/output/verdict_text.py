"""What `forward`, `advise` and `compare` print."""

import re
from collections.abc import Callable

from bench.analysis.report import ForwardReport
from bench.analysis.units import MISSING, duration, number
from bench.analysis.verdicts.advice import Advice
from bench.analysis.verdicts.compare import Change, Comparison
from bench.output.table import Table, paragraph


def render_forward(report: ForwardReport) -> str:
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
    return "\n\n".join([*parts, paragraph(found.text)])


def advice_table(advice: Advice) -> Table:
    rows = [
        [
            row.setup,
            row.change,
            number(row.states_per_s),
            number(row.ratio),
            _interval(row.interval),
            number(row.mean_batch),
        ]
        for row in advice.rows
    ]
    return Table(
        "", ["the model runs", "you change", "states/s", "ratio", "interval", "batch"], rows, 2
    )


def _interval(bounds: tuple[float, float] | None) -> str:
    if not bounds:
        return MISSING
    return "-".join(map(number, bounds)) if bounds[1] < 100 * bounds[0] else "too wide"


def advice_reasons(advice: Advice) -> list[str]:
    reasons = [f"Why: {advice.why}", f"Assumed: {advice.assumed}"]
    if advice.caution:
        reasons.append(f"Caution, for at least one row: {advice.caution}")
    return [*reasons, f"Not measured: {'; '.join(advice.not_measured)}."]


def render_advice(advice: Advice) -> str:
    reasons = [paragraph(reason, "  ") for reason in advice_reasons(advice)]
    reasons.append(f"Best setting: {advice.best_flags}")  # unwrapped, to be copied
    return "\n\n".join([paragraph(advice.text), advice_table(advice).text(), "\n".join(reasons)])


def render_comparison(comparison: Comparison, markdown: bool = False) -> str:
    rows = []
    for point in comparison.points:
        rows.append([point.label, "requests/s", *_cells(point.requests_per_s, number)])
        rows.append([point.label, "p95", *_cells(point.observer_p95_s, duration)])
    headers = ["point", "metric", "old", "new", "change", "interval", "verdict"]
    notes = [f"Simulated device: {name}." for name in comparison.simulated]
    notes += [
        f"At {point.label}, {grew.stage} grew from {duration(grew.old_s)} to "
        f"{duration(grew.new_s)}."
        for point in comparison.points
        if (grew := point.grew)
        and any(change.verdict != "ok" for change in point.changes)
        and (len(comparison.points) > 1 or comparison.verdict != "regression")
    ]
    notes += [f"Differs: {difference}" for difference in comparison.differences]
    notes += [f"Not compared: {label}" for label in comparison.unmatched]
    if markdown:
        table = Table("", headers, [[_escape(cell) for cell in row] for row in rows], 2).markdown()
        verdict, _, rest = _escape(comparison.text).partition(":")
        parts = [f"**{verdict}**:{rest}", table, "\n".join(f"- {_escape(note)}" for note in notes)]
    else:
        listed = "\n".join(paragraph(note, "  ") for note in notes)
        parts = [paragraph(comparison.text), Table("", headers, rows, 2).text(), listed]
    return "\n\n".join(filter(None, parts))


def _cells(change: Change, show: Callable[[float], str]) -> list[str]:
    interval = " to ".join(f"{bound - 1:+.0%}" for bound in change.interval or [])
    by = f"{change.ratio - 1:+.1%}"
    return [show(change.old), show(change.new), by, interval or MISSING, change.verdict]


def _escape(text: str) -> str:
    return re.sub(r"([\\|*<\[])", r"\\\1", text)
