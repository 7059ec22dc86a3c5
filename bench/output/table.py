"""A table of text, and its form on a terminal."""

import textwrap
from dataclasses import dataclass, replace

from tabulate import tabulate

from bench.analysis.units import MISSING
from bench.host.streams import printable, printable_line

WIDTH = 100
_NOTHING = {"0", "0%", "0.0%", MISSING}


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    labels: int = 1  # the first columns, which name a row; the rest are figures
    is_for_experts: bool = False  # then a terminal shows it only with --verbose

    def __post_init__(self) -> None:
        """Escapes users' control codes now, so that the columns' widths count the escapes."""
        headers, *rows = (list(map(printable_line, row)) for row in (self.headers, *self.rows))
        object.__setattr__(self, "headers", headers)
        object.__setattr__(self, "rows", rows)

    def without_zeros(self) -> "Table":
        """Without the rows, and then the columns, whose figures are all zero or missing."""
        rows = [row for row in self.rows if not _NOTHING.issuperset(row[self.labels :])]
        kept = [
            column
            for column in range(len(self.headers))
            if column < self.labels or any(row[column] not in _NOTHING for row in rows)
        ]
        rows = [[row[column] for column in kept] for row in rows]
        return replace(self, headers=[self.headers[column] for column in kept], rows=rows)

    def markdown(self) -> str:
        return tabulate(
            self.rows, self.headers, "pipe", disable_numparse=True, colalign=self._sides()
        )

    def grid(self) -> str:
        # As a row, since tabulate pads headers by two columns each.
        rows = [self.headers, *self.rows]
        top, header, *body, _ = tabulate(rows, disable_numparse=True, colalign=self._sides()).split(
            "\n"
        )
        return "\n".join([header, top, *body])

    def _sides(self) -> list[str]:
        return ["left"] * self.labels + ["right"] * (len(self.headers) - self.labels)

    def excess(self) -> int:
        return max(len(line) for line in self.grid().splitlines()) - WIDTH

    def text(self) -> str:
        """The widest naming column gives way if the table would not fit."""
        rows, excess = self.rows, self.excess()
        if excess > 0 and rows and self.labels:
            widths = [max(len(row[column]) for row in rows) for column in range(self.labels)]
            column = widths.index(max(widths))
            rows = [list(row) for row in rows]
            for row in rows:
                row[column] = _shorten(row[column], max(max(widths) - excess, 12))
        return f"{paragraph(self.title)}\n{replace(self, rows=rows).grid()}".lstrip("\n")


def _shorten(text: str, width: int) -> str:
    head = (width - 3) // 2
    return text if len(text) <= width else f"{text[:head]}...{text[head + 3 - width :]}"


def paragraph(text: str, indent: str = "") -> str:
    """Lines after the first get `indent`."""
    return textwrap.fill(
        printable(text),
        WIDTH,
        subsequent_indent=indent,
        break_on_hyphens=False,
        break_long_words=False,
    )
