"""The tables of a recorded training or pipeline loop."""

from typing import Any

from bench.analysis.units import duration, percent
from bench.output.table import Table

_FIGURES = ("mean", "median", "p95", "min", "max")


def tables(spans: dict[str, Any]) -> list[Table]:
    def by_name(title: str, key: str) -> Table:
        rows = [
            [
                *(row["process"], row["name"], f"{row['count']:,}"),
                *(duration(row[key][figure]) for figure in _FIGURES),
            ]
            for row in spans["names"]
            if row[key]
        ]
        return Table(title, ["process", "name", "count", *_FIGURES], rows, 2)

    iterations = [
        [
            *(row["process"], f"{row['iterations']:,}"),
            *(duration(row[key]) for key in ("mean_s", "active_s", "idle_s")),
            percent(row["idle_s"] / row["mean_s"] if row["mean_s"] else None),
        ]
        for row in spans["iterations"]
    ]
    headers = ["process", "iterations", "length", "active", "idle", "idle share"]
    found = [
        by_name("Durations", "duration_s"),
        by_name("Gaps since the thread's event before", "gap_s"),
        Table("The mean iteration", headers, iterations),
    ]
    return [table for table in found if table.rows]
