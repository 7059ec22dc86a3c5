"""Did it get slower? A loss beyond the tolerance is established, ruled out, or neither."""

import math
from statistics import geometric_mean, median
from typing import Literal

import numpy as np
from msgspec import Struct

from bench.analysis.read.saved_run import SavedReport
from bench.analysis.result import PointResult, Spread, emulation_of, simulated_devices, warnings_of
from bench.analysis.statistics import critical_t, ratio
from bench.analysis.units import duration, percent
from bench.analysis.verdicts import matching
from bench.analysis.verdicts.ranking import USUAL_STARVED

Verdict = Literal["ok", "regression", "inconclusive"]
EXIT_CODES: dict[Verdict, int] = {"ok": 0, "regression": 1, "inconclusive": 3}
FEWEST_REPEATS, MOST_REPEATS = 3, 100
_DISTURBED = {
    "machine_busy": "other programs used the cores",
    "repeats_disagree": "the repeats disagree",
    "unstable": "the rate changed within a window",
    "stalls": "a process stalled",
}


class Change(Struct, frozen=True, kw_only=True):
    """How one metric changed at one point."""

    old: float
    new: float
    repeats: tuple[int, int]
    ratio: float
    interval: tuple[float, float] | None
    verdict: Verdict
    repeats_needed: int | None


class GrownStage(Struct, frozen=True):
    stage: str
    old_s: float
    new_s: float
    is_clear: bool  # beyond the noise of the repeats


class ComparedPoint(Struct, frozen=True, kw_only=True):
    label: str
    requests_per_s: Change
    observer_p95_s: Change
    grew: GrownStage | None
    moving_share: Change | None = None  # of the ticks of robots

    @property
    def changes(self) -> list[Change]:
        return [self.requests_per_s, self.observer_p95_s, *filter(None, [self.moving_share])]


class Comparison(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    text: str
    tolerance: float
    comparisons: int
    simulated: list[str]
    emulated: list[str]
    warnings: list[str]
    points: list[ComparedPoint]
    unmatched: list[str]
    differences: list[str]
    lacking: int  # of OLD's points, in NEW
    disturbances: list[str]  # signs that the machine was not quiet


def compare(old: SavedReport, new: SavedReport, tolerance: float) -> Comparison:
    pairs, unmatched, lacking = matching.match(old, new)
    # A rate and a latency for each, and for robots the ticks with an action.
    comparisons = sum(2 + bool(after.control) for _, after in pairs)
    points = []
    for before, after in pairs:
        rates = before.per_repeat.requests_per_s, after.per_repeat.requests_per_s
        latencies = before.per_repeat.observer_p95_s, after.per_repeat.observer_p95_s
        moving, was, now = None, before.per_repeat.moving_share, after.per_repeat.moving_share
        if was and now:
            moving = _judge(
                was, now, min(tolerance, USUAL_STARVED), comparisons, higher_is_better=True
            )
        point = ComparedPoint(
            moving_share=moving,
            label=matching.label(new, after),
            requests_per_s=_judge(*rates, tolerance, comparisons, higher_is_better=True),
            observer_p95_s=_judge(*latencies, tolerance, comparisons, higher_is_better=False),
            grew=_grown_stage(before, after),
        )
        points.append(point)
    # Figures of a point at which too many requests failed establish nothing.
    valid = [point for point, pair in zip(points, pairs) if not any(each.invalid for each in pair)]
    changes = [change for point in valid for change in point.changes]
    verdicts = {change.verdict for change in changes}
    unfinished = [side for side, run in (("OLD", old), ("NEW", new)) if not run.complete]
    verdict: Verdict
    if any(after.invalid and not before.invalid for before, after in pairs):
        verdict, text = "regression", "Regression: in NEW, the target failed too many requests."
    elif "regression" in verdicts:
        verdict, text = "regression", _regression(valid, tolerance)
    elif len(valid) < len(points):
        sides = "OLD and NEW" if any(after.invalid for _, after in pairs) else "OLD"
        verdict = "inconclusive"
        text = f"Inconclusive: in {sides}, the target failed too many requests."
    elif unfinished:
        verdict = "inconclusive"
        text = f"Inconclusive: {unfinished[0]} is incomplete. Finish it with `run --resume`."
    elif "inconclusive" in verdicts:
        verdict, text = "inconclusive", _inconclusive(changes, tolerance)
    else:
        verdict = "ok"
        where = "every point that was compared" if unmatched else "every point"
        text = f"No regression: a loss beyond {percent(tolerance)} is ruled out at {where}."
    disturbances = _disturbances(pairs)
    if verdict == "inconclusive":
        text += _signs(points, disturbances)
    if lacking:
        text += f" NEW lacks {lacking} of OLD's {len(old.results)} points, which are not judged."
    return Comparison(
        verdict=verdict,
        text=text,
        tolerance=tolerance,
        comparisons=comparisons,
        simulated=simulated_devices(result for pair in pairs for result in pair),
        emulated=emulation_of(result for pair in pairs for result in pair),
        warnings=_warnings(old, new, pairs),
        points=points,
        unmatched=unmatched,
        differences=matching.differences(old, new, pairs),
        lacking=lacking,
        disturbances=disturbances,
    )


def _judge(
    before: Spread, after: Spread, tolerance: float, comparisons: int, *, higher_is_better: bool
) -> Change:
    old, new = before.values, after.values
    estimate = ratio(new, old, comparisons)
    edge = 1 - tolerance if higher_is_better else 1 + tolerance
    bounds = estimate.bounds if min(len(old), len(new)) >= FEWEST_REPEATS else None
    verdict: Verdict = "inconclusive"
    needed = None
    if bounds and bounds[0] <= edge <= bounds[1]:
        needed = _repeats_needed(old, new, abs(math.log(estimate.value / edge)), comparisons)
    elif bounds:
        verdict = "ok" if (bounds[0] > edge) == higher_is_better else "regression"
    return Change(
        old=geometric_mean(old),
        new=geometric_mean(new),
        repeats=(len(old), len(new)),
        ratio=estimate.value,
        interval=bounds,
        verdict=verdict,
        repeats_needed=needed,
    )


def _repeats_needed(old: list[float], new: list[float], gap: float, comparisons: int) -> int | None:
    """How many would put the interval on one side of the edge, if nothing else changed."""
    variance = np.log(old).var(ddof=1) + np.log(new).var(ddof=1)
    for count in range(min(len(old), len(new)) + 2, MOST_REPEATS + 1):
        if critical_t(count - 1, comparisons) * math.sqrt(variance / count) < gap:
            return count
    return None


def _grown_stage(before: PointResult, after: PointResult) -> GrownStage | None:
    """The stage whose mean grew most.

    A queue grows with whatever it waits for. So if the agent's own work grew in step with it,
    that work is named instead.
    """
    old, new = (
        {stage: median(means) for stage, means in result.per_repeat.stage_means_s.items()}
        for result in (before, after)
    )
    growth = {stage: new[stage] - old[stage] for stage in new if stage in old}
    total = sum(growth.values())
    if total <= 0:
        return None
    stage = max(growth, key=growth.__getitem__)
    work = [name for name in growth if name not in ("queue", "backlog") and old[name] > 0]
    cause = max(work, key=growth.__getitem__, default=None)
    if stage not in work and cause in ("prepare", "forward", "reply"):
        is_in_step = growth[cause] / old[cause] * sum(old.values()) >= total / 2
        stage = cause if is_in_step else stage
    later, earlier = (result.per_repeat.stage_means_s[stage] for result in (after, before))
    return GrownStage(
        stage, old[stage], new[stage], _has_clearly_grown(later, earlier, sum(old.values()))
    )


def _has_clearly_grown(new: list[float], old: list[float], latency_s: float) -> bool:
    if min(*new, *old) <= 0 or median(new) - median(old) < 0.05 * latency_s:
        return False
    bounds = ratio(new, old).bounds
    # With too few repeats for a useful interval, a stage that is far slower in all of them counts.
    return bool(bounds and bounds[0] > 1.05) or min(new) > 1.4 * max(old)


def _warnings(old: SavedReport, new: SavedReport, pairs: list[matching.Pair]) -> list[str]:
    """One that only one side has names that side."""
    of_old = [*warnings_of(before for before, _ in pairs), *old.cautions]
    of_new = [*warnings_of(after for _, after in pairs), *new.cautions]
    return [text if text in of_new else f"OLD: {text}" for text in of_old] + [
        f"NEW: {text}" for text in of_new if text not in of_old
    ]


def _disturbances(pairs: list[matching.Pair]) -> list[str]:
    signs = [
        f"in {side}, {_DISTURBED[finding.code]}"
        for index, side in enumerate(("OLD", "NEW"))
        for pair in pairs
        for finding in pair[index].findings
        if finding.code in _DISTURBED
    ]
    return list(dict.fromkeys(signs))


def _signs(points: list[ComparedPoint], disturbances: list[str]) -> str:
    """What can be said even without a verdict."""
    text, grown = "", [(p.label, p.grew) for p in points if p.grew and p.grew.is_clear]
    if grown:
        label, grew = max(grown, key=lambda each: each[1].new_s / each[1].old_s)
        text += (
            f" At {label}, `{grew.stage}` clearly grew, from {duration(grew.old_s)} to "
            f"{duration(grew.new_s)}."
        )
    if disturbances:
        text += f" The machine may have been disturbed: {'; '.join(disturbances)}."
    return text


def _regression(points: list[ComparedPoint], tolerance: float) -> str:
    worse = [p for p in points if any(change.verdict == "regression" for change in p.changes)]
    worst = min(worse, key=lambda point: point.requests_per_s.ratio)
    text = (
        f"Regression: {len(worse)} of {len(points)} point(s) lost more than {percent(tolerance)}. "
        f"At {worst.label}, throughput changed by {worst.requests_per_s.ratio - 1:+.0%} "
        f"and p95 by {worst.observer_p95_s.ratio - 1:+.0%}"
    )
    if moving := worst.moving_share:
        text += f"; starved ticks went from {percent(1 - moving.old)} to {percent(1 - moving.new)}"
    if grew := worst.grew:
        text += f"; `{grew.stage}` grew from {duration(grew.old_s)} to {duration(grew.new_s)}"
    return text + "."


def _inconclusive(changes: list[Change], tolerance: float) -> str:
    open_ones = [change for change in changes if change.verdict == "inconclusive"]
    fewest = min(min(change.repeats) for change in open_ones)
    if fewest < FEWEST_REPEATS:
        return (
            f"Inconclusive: {fewest} repeat(s) cannot tell a change from noise. Run both sides "
            f"with --repeats 5; {FEWEST_REPEATS} is the least."
        )
    needed = [change.repeats_needed for change in open_ones if change.repeats_needed]
    remedy = "The change is too near the tolerance, for this much noise, for repeats to settle it"
    if len(needed) == len(open_ones):
        remedy = f"About --repeats {max(needed)} on both sides would settle it"
    return (
        f"Inconclusive: a loss beyond {percent(tolerance)} is neither established nor ruled out. "
        f"{remedy}; a longer --duration_s, a quieter machine or a wider --tolerance helps."
    )
