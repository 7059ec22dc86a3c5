"""What `tune --starved` says of its largest fleet."""

from dataclasses import replace

from bench.analysis.result import PointResult
from bench.analysis.units import duration, percent
from bench.analysis.verdicts.ranking import Budget
from bench.plan.settings import Point

_CHOSEN = ("in_flight", "max_batch", "max_wait_ms", "refill", "duration_s")  # by the search


def is_fresher(point: Point, best: Point) -> bool:
    """Whether it is the same set-up, but with a larger refill."""
    return point.refill > best.refill and _is_same_set_up(point, best)


def _is_same_set_up(one: Point, other: Point) -> bool:
    return replace(one, **{name: getattr(other, name) for name in _CHOSEN}) == other


def verdict(best: PointResult, held: list[PointResult], budget: Budget, met: bool) -> str:
    """`held` are the fleets that kept the budget for longer."""
    control = best.control
    assert control
    worst = f"the worst robot starved for {percent(control.worst_starved_share)} of its ticks"
    for name in budget.limits_s:
        worst += f", at a {name} of {duration(getattr(best.observer_latency, name))}"
    if not met:
        return (
            f"No fleet that was tried keeps the budget of {budget.describe()}. In the nearest, of "
            f"{control.robots:,}, {worst}."
        )
    text = (
        f"One server keeps {control.robots:,} robot(s) within {budget.describe()}: over "
        f"{duration(best.window_s)}, {worst}. With --refill {best.settings.refill}, {_age(best)}."
    )
    fresher = (each for each in held if is_fresher(each.settings, best.settings))
    if other := max(fresher, key=budget.rank, default=None):
        text += (
            f" With --refill {other.settings.refill}, it keeps {other.settings.robots:,}, and "
            f"{_age(other)}."
        )
    return text


def what_limits(best: PointResult, tried: list[PointResult], budget: Budget, met: bool) -> str:
    """What happened to the next larger fleet, or if none kept the budget, to the nearest."""
    point = best.settings
    larger = [
        each
        for each in tried
        if each.settings.robots > point.robots
        and each.settings.refill == point.refill
        and _is_same_set_up(each.settings, point)
    ]
    missed = [each for each in larger if not budget.seems_kept(each)] if met else [best]
    if not missed:
        return "No larger fleet missed the budget, so more robots may fit; raise --trials."
    nearest = min(missed, key=lambda each: each.settings.robots)
    cause = nearest.finding("emulation_late", "failed_requests", "overloaded", "starved")
    if not met and not cause:
        return (
            f"A reply takes {duration(nearest.observer_latency.p50)} at p50, for so small a fleet."
        )
    if not met or (cause and cause.code in ("emulation_late", "failed_requests")):
        return f"With {nearest.settings.robots:,} robot(s): {cause.text}" if cause else ""
    assert nearest.control
    what = f"the latency's p95 was {duration(nearest.observer_latency.p95)}"
    if nearest.control.backlog_growth_s:
        what = "the backlog grew for as long as the trial lasted"
    elif nearest.control.worst_starved_share > (budget.starved or 0):
        what = f"the worst starved for {percent(nearest.control.worst_starved_share)} of its ticks"
    return f"With {nearest.settings.robots:,} robots, {what}."


def _age(result: PointResult) -> str:
    assert result.control
    p50, p95 = map(duration, result.control.ages_s)
    return f"actions are {p50} old at p50 and {p95} at p95"
