"""Did it get slower? A loss beyond the tolerance is established, ruled out, or neither."""

import math
from statistics import geometric_mean, median
from typing import Any

import numpy as np

from bench.analysis.metrics.summary import Result
from bench.analysis.report import simulated_devices
from bench.analysis.statistics import critical_t, ratio
from bench.analysis.units import duration, percent
from bench.analysis.verdicts import matching
from bench.analysis.verdicts.matching import Content
from bench.store.folder import FORMAT

REGRESSION, OK, INCONCLUSIVE = "regression", "ok", "inconclusive"
EXIT_CODES = {OK: 0, REGRESSION: 1, INCONCLUSIVE: 3}
FEWEST_REPEATS, MOST_REPEATS = 3, 100
# Each metric, and whether more of it is better.
METRICS = {"requests_per_s": True, "observer_p95_s": False}


def compare(old: Content, new: Content, tolerance: float) -> Content:
    pairs, unmatched = matching.match(old, new)
    comparisons = len(pairs) * len(METRICS)
    points: list[dict[str, Any]] = []
    for before, after in pairs:
        metrics = {
            name: judge(
                *(result["per_repeat"][name]["values"] for result in (before, after)),
                higher_is_better=higher,
                tolerance=tolerance,
                comparisons=comparisons,
            )
            for name, higher in METRICS.items()
        }
        label = matching.label(new, after)
        points.append({"label": label, **metrics, "grew": _grown_stage(before, after)})
    judged = [point[name] for point in points for name in METRICS]
    verdicts = {each["verdict"] for each in judged}
    unfinished = [side for side, run in (("OLD", old), ("NEW", new)) if not run["complete"]]
    if REGRESSION in verdicts:
        verdict, text = REGRESSION, _regression(points, tolerance)
    elif unfinished:
        text = f"Inconclusive: {unfinished[0]} is incomplete. Finish it with `run --resume`."
        verdict = INCONCLUSIVE
    elif INCONCLUSIVE in verdicts:
        verdict, text = INCONCLUSIVE, _inconclusive(judged, tolerance)
    else:
        text = f"No regression: a loss beyond {percent(tolerance)} is ruled out at every point."
        verdict = OK
    return {
        "format": FORMAT,
        "command": "compare",
        "verdict": verdict,
        "text": text,
        "tolerance": tolerance,
        "comparisons": comparisons,
        "simulated": simulated_devices([result for pair in pairs for result in pair]),
        "points": points,
        "unmatched": unmatched,
        "differences": matching.differences(old, new, pairs),
    }


def judge(
    old: list[float],
    new: list[float],
    *,
    higher_is_better: bool,
    tolerance: float,
    comparisons: int,
) -> dict[str, Any]:
    if min(*old, *new) <= 0:
        raise ValueError("a rate or latency is not positive")
    estimate = ratio(new, old, comparisons)
    edge = 1 - tolerance if higher_is_better else 1 + tolerance
    verdict, needed, bounds = INCONCLUSIVE, None, None
    if min(len(old), len(new)) >= FEWEST_REPEATS:
        assert estimate.low is not None and estimate.high is not None
        bounds = [estimate.low, estimate.high]
        if estimate.high < edge or estimate.low > edge:
            verdict = OK if (estimate.low > edge) == higher_is_better else REGRESSION
        else:
            needed = _repeats_needed(old, new, abs(math.log(estimate.value / edge)), comparisons)
    return {
        "old": geometric_mean(old),
        "new": geometric_mean(new),
        "repeats": [len(old), len(new)],
        "ratio": estimate.value,
        "interval": bounds,
        "verdict": verdict,
        "repeats_needed": needed,
    }


def _repeats_needed(old: list[float], new: list[float], gap: float, comparisons: int) -> int | None:
    """How many would put the interval on one side of the edge, if nothing else changed."""
    variance = np.log(old).var(ddof=1) + np.log(new).var(ddof=1)
    for count in range(min(len(old), len(new)) + 2, MOST_REPEATS + 1):
        if critical_t(count - 1, comparisons) * math.sqrt(variance / count) < gap:
            return count
    return None


def _grown_stage(before: Result, after: Result) -> dict[str, Any] | None:
    """The stage whose mean grew most, and any other whose growth may be what caused that."""
    old, new = (
        {stage: median(means) for stage, means in result["per_repeat"]["stage_means_s"].items()}
        for result in (before, after)
    )
    growth = {stage: new[stage] - old[stage] for stage in new if stage in old}
    # Waiting grows with whatever is waited for, so it is named only if no work grew as much.
    total = sum(growth.values())
    work = {s: ns for s, ns in growth.items() if s not in ("queue", "backlog") and old[s] > 0}
    stage = max(growth, key=growth.__getitem__)
    cause = max(work, key=work.__getitem__)
    if total <= 0:
        return None
    if stage not in work and work[cause] / old[cause] >= total / sum(old.values()) / 2:
        stage = cause if cause in ("prepare", "forward", "reply") else stage
    return {"stage": stage, "old_s": old[stage], "new_s": new[stage]}


def _regression(points: list[dict[str, Any]], tolerance: float) -> str:
    worse = [p for p in points if any(p[name]["verdict"] == REGRESSION for name in METRICS)]
    worst = min(worse, key=lambda point: point["requests_per_s"]["ratio"])
    text = (
        f"Regression: {len(worse)} of {len(points)} point(s) lost more than {percent(tolerance)}. "
        f"At {worst['label']}, throughput changed by {worst['requests_per_s']['ratio'] - 1:+.0%} "
        f"and p95 by {worst['observer_p95_s']['ratio'] - 1:+.0%}"
    )
    if grew := worst["grew"]:
        text += (
            f"; `{grew['stage']}` grew from {duration(grew['old_s'])} to {duration(grew['new_s'])}"
        )
    return text + "."


def _inconclusive(judged: list[dict[str, Any]], tolerance: float) -> str:
    open_ones = [each for each in judged if each["verdict"] == INCONCLUSIVE]
    fewest = min(min(each["repeats"]) for each in open_ones)
    if fewest < FEWEST_REPEATS:
        return (
            f"Inconclusive: {fewest} repeat(s) cannot tell a change from noise. Run both sides "
            f"with --repeats 5; {FEWEST_REPEATS} is the least."
        )
    needed = [each["repeats_needed"] for each in open_ones]
    remedy = "The change is too near the tolerance, for this much noise, for repeats to settle it"
    if None not in needed:
        remedy = f"About --repeats {max(needed)} on both sides would settle it"
    return (
        f"Inconclusive: a loss beyond {percent(tolerance)} is neither established nor ruled out. "
        f"{remedy}; a longer --duration_s, a quieter machine or a wider --tolerance helps."
    )
