"""What `tune --starved` says of its largest fleet."""

from bench.analysis.result import PointResult
from bench.analysis.units import duration, percent
from bench.analysis.verdicts.ranking import Budget


def verdict(best: PointResult, trials: list[PointResult], budget: Budget, met: bool) -> str:
    control = best.control
    assert control
    worst = f"the worst robot starved for {percent(control.worst_starved_share)} of its ticks"
    if not met:
        return (
            f"No fleet that was tried keeps the budget of {budget.describe()}. In the nearest, of "
            f"{control.robots:,}, {worst}."
        )
    text = (
        f"One server keeps {control.robots:,} robot(s) within {budget.describe()}: over "
        f"{duration(best.window_s)}, {worst}. With --refill {best.settings.refill}, {_age(best)}."
    )
    fresher = [
        t for t in trials if budget.seems_kept(t) and t.settings.refill > best.settings.refill
    ]
    if other := max(fresher, key=budget.rank, default=None):
        text += (
            f" That age is the price of the larger fleet: with --refill {other.settings.refill}, "
            f"{other.settings.robots:,} kept the budget in a trial, and {_age(other)}."
        )
    return text


def what_limits(best: PointResult, tried: list[PointResult], budget: Budget, met: bool) -> str:
    """What happened to the next larger fleet, or if none kept the budget, to the nearest."""
    point = best.settings
    larger = [
        each
        for each in tried
        if each.settings.robots > point.robots and each.settings.refill == point.refill
    ]
    missed = [each for each in larger if not budget.seems_kept(each)] if met else [best]
    if not missed:
        return "No larger fleet missed the budget, so more robots may fit; raise --trials."
    nearest = min(missed, key=lambda each: each.settings.robots)
    cause = nearest.finding("emulation_late", "failed_requests", "overloaded", "starved")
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
