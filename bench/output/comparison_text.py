"""What `compare` prints: for a terminal, or as Markdown."""

import re
from collections.abc import Callable

from bench.analysis.units import MISSING, duration, number
from bench.analysis.verdicts.compare import Change, Comparison
from bench.output.table import Table, paragraph

_HEADERS = ["point", "metric", "old", "new", "change", "interval", "verdict"]
Quote = Callable[[str], str]  # makes users' own text safe to show


def render_comparison(comparison: Comparison) -> str:
    notes = "\n".join(paragraph(note, "  ") for note in _notes(comparison, str))
    table = Table("", _HEADERS, _rows(comparison, str), 2)
    return "\n\n".join(filter(None, [paragraph(comparison.text), table.text(), notes]))


def render_markdown(comparison: Comparison) -> str:
    text = comparison.text
    for label in sorted({point.label for point in comparison.points}, key=len, reverse=True):
        if f"At {label}, " in text:
            text = text.replace(f"At {label}, ", f"At {_code(label)}, ")
            break
    verdict, _, rest = text.partition(":")
    # A table is cut at its bars before anything else is read, even inside code.
    rows = _rows(comparison, lambda label: _code(label).replace("|", "\\|"))
    notes = "\n".join(f"- {note}" for note in _notes(comparison, _code))
    table = Table("", _HEADERS, rows, 2).markdown()
    return "\n\n".join(filter(None, [f"**{verdict}**:{rest}", table, notes]))


def _code(text: str) -> str:
    """Only as code is text safe from markup, links, mentions and emoji alike."""
    text = " ".join(text.split())
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text}`"


def _rows(comparison: Comparison, quote: Quote) -> list[list[str]]:
    rows = []
    for point in comparison.points:
        rows.append([quote(point.label), "requests/s", *_cells(point.requests_per_s, number)])
        rows.append([quote(point.label), "p95", *_cells(point.observer_p95_s, duration)])
    return rows


def _cells(change: Change, show: Callable[[float], str]) -> list[str]:
    interval = " to ".join(f"{bound - 1:+.0%}" for bound in change.interval or [])
    by = f"{change.ratio - 1:+.1%}"
    return [show(change.old), show(change.new), by, interval or MISSING, change.verdict]


def _notes(comparison: Comparison, quote: Quote) -> list[str]:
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
