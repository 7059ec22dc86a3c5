"""The picture of a search: each trial's rate against its latency, with the budget."""

from collections.abc import Iterator

from bench.analysis.units import duration
from bench.analysis.verdicts.tuned import Row, Tuned
from bench.output.charts import COLOURS, Chart, figure, scale, svg

_MARKS = {
    "kept": ("o", COLOURS["forward"]),
    "over": ("x", COLOURS["reply"]),
    "overloaded": ("s", COLOURS["backlog"]),
    "emulation late": ("d", "#888888"),
}


def tune_charts(tuned: Tuned) -> Iterator[Chart]:
    for percentile in dict.fromkeys(["p95", *tuned.budget_s]):
        yield f"Rate against {percentile}; numbers are trials", _chart(tuned, percentile)


def _chart(tuned: Tuned, percentile: str) -> str:
    def place(row: Row) -> tuple[float, float]:
        return getattr(row, f"{percentile}_s"), row.states_per_s

    made, axes = figure(4)
    for outcome, (marker, colour) in _MARKS.items():
        if rows := [row for row in tuned.rows if row.outcome == outcome]:
            label = "a trial" if outcome == "kept" and not tuned.budget_s else outcome
            axes.plot(*zip(*map(place, rows)), marker, color=colour, label=label)
    for row in tuned.rows:
        axes.annotate(row.point, place(row), xytext=(5, -3), textcoords="offset points", size=8)
    for row in tuned.finals:
        if row.point == tuned.best_point:
            label = f"{'best' if tuned.met else 'nearest'}, measured afresh"
            axes.plot(*place(row), "*", color="#e69f00", markersize=16, zorder=1, label=label)
    latencies, rates = map(list, zip(*map(place, tuned.rows + tuned.finals)))
    if limit_s := tuned.budget_s.get(percentile):
        axes.axvline(limit_s, color="black", linestyle="--", label=f"budget, {duration(limit_s)}")
        latencies.append(limit_s)
    axes.set(xlabel=f"{percentile} of the latency", ylabel="states/s")
    scale(axes, "x", latencies, is_time=True)
    scale(axes, "y", rates)
    made.legend(loc="outside right upper")
    return svg(made)
