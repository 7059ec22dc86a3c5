"""Combine the repeats of one point."""

from statistics import median
from typing import Any

from bench.analysis.metrics.summary import METRICS, OBSERVER_LATENCY, Result
from bench.analysis.statistics import interval


def combine(results: list[Result]) -> Result:
    """Rates and percentiles are medians. Breakdowns are the median repeat's, so they add up."""
    by_rate = sorted(results, key=lambda result: result["requests_per_s"])
    combined = dict(by_rate[(len(results) - 1) // 2])
    for key in ("requests_per_s", "states_per_s"):
        combined[key] = median(result[key] for result in results)
    for key in METRICS:
        if rows := [result[key] for result in results if result[key]]:
            combined[key] = {name: median(row[name] for row in rows) for name in rows[0]}
    if combined["open_loop"]:
        combined["open_loop"] |= {"achieved_per_s": combined["requests_per_s"]}
    # One bad repeat must show, whichever is the median.
    clocks = [result["clock"] for result in results]
    combined["clock"] = combined["clock"] | {
        "worst_bound_s": max(clock["worst_bound_s"] for clock in clocks),
        **{
            key: sum(c[key] for c in clocks)
            for key in ("out_of_order", "out_of_order_beyond_bound")
        },
    }
    combined["notes"] = sorted({note for result in results for note in result["notes"]})
    combined["per_repeat"] = {
        "requests_per_s": _spread([result["requests_per_s"] for result in results]),
        "states_per_s": _spread([result["states_per_s"] for result in results]),
        "observer_p95_s": _spread([result[OBSERVER_LATENCY]["p95"] for result in results]),
        "stage_means_s": {
            stage: [result["stages_s"][stage]["mean"] for result in results]
            for stage, times in combined["stages_s"].items()
            if times
        },
    }
    return combined


def _spread(values: list[float]) -> dict[str, Any]:
    estimate = interval(values)
    bounds = None if estimate.low is None else [estimate.low, estimate.high]
    return {"values": values, "median": median(values), "interval": bounds}
