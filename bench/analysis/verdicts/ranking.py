"""Rank results, under a latency budget or without one."""

import math
from dataclasses import dataclass

from bench.analysis.result import PointResult
from bench.analysis.units import duration, percent

# Rates that are equal, as those of an open loop are, go to the lower p95.
P95_WEIGHT = 0.02
_AGE_WEIGHT = 1e-6
USUAL_STARVED = 0.01  # with which a sweep names its best fleet
_ONE_MISS_IN = 5  # repeats; a machine's own hiccup should not decide


@dataclass(frozen=True)
class Budget:
    p95_ms: float | None = None
    p99_ms: float | None = None
    starved: float | None = None  # the largest share of any robot's ticks without an action

    @property
    def has_limits(self) -> bool:
        return bool(self.limits_s) or self.starved is not None

    @property
    def limits_s(self) -> dict[str, float]:
        """The limit for each percentile. Empty without a budget."""
        given = {"p95": self.p95_ms, "p99": self.p99_ms}
        return {name: limit_ms / 1e3 for name, limit_ms in given.items() if limit_ms}

    def describe(self) -> str:
        parts = [] if self.starved is None else [f"{percent(self.starved)} starved ticks"]
        parts += [f"{name} {duration(limit)}" for name, limit in self.limits_s.items()]
        return " and ".join(parts)

    def use(self, result: PointResult) -> float:
        """The share of the budget that the result takes. Above 1 is too slow."""
        latency, limits = result.observer_latency, self.limits_s
        uses = [getattr(latency, name) / limits[name] for name in limits]
        if self.starved is not None and result.control:
            uses.append(result.control.worst_starved_share / max(self.starved, 1e-12))
        return max(uses, default=0)

    def misses(self, result: PointResult) -> int:
        """How many of its repeats were too slow."""
        spreads = {"p95": result.per_repeat.observer_p95_s, "p99": result.per_repeat.observer_p99_s}
        slow = {
            repeat
            for name, limit_s in self.limits_s.items()
            if (spread := spreads[name])
            for repeat, value in enumerate(spread.values)
            if value > limit_s
        }
        return len(slow)

    def is_steady(self, result: PointResult) -> bool:
        """Whether the load that was asked for was served. If not, the latency says nothing."""
        if result.invalid or result.finding("overloaded"):
            return False
        if result.control:  # late timers only make it harder, and count as starved ticks
            return not result.control.backlog_growth_s
        return not (self.limits_s and result.finding("emulation_late"))

    def seems_kept(self, result: PointResult) -> bool:
        return self.is_steady(result) and self.use(result) <= 1

    def may_be_kept(self, result: PointResult, repeats: int) -> bool:
        """Whether the misses so far are few enough for that many repeats in all."""
        return self.misses(result) <= repeats // _ONE_MISS_IN

    def is_kept(self, result: PointResult, repeats: int) -> bool:
        is_whole = result.repeats >= repeats
        return is_whole and self.seems_kept(result) and self.may_be_kept(result, repeats)

    def rank(self, result: PointResult) -> tuple[bool, bool, float]:
        """A sort key; higher is better. Of results that miss the budget, the nearest is best."""
        if self.seems_kept(result):
            return True, True, merit(result)
        nearness = -self.use(result) if self.has_limits else math.log(result.rate)
        return False, self.is_steady(result), nearness


def merit(result: PointResult) -> float:
    """The logarithm of a steady result's rate, and a little for a low p95."""
    if result.control:  # or of its robots, and a little for fresh actions
        age = result.control.action_age_s
        return math.log(result.control.robots) - (_AGE_WEIGHT * math.log(age.p95) if age else 0)
    rate, offered = result.rate, result.settings.rate
    if offered:  # what it achieved differs from that only by chance
        rate = offered * result.states_per_s / result.requests_per_s
    return math.log(rate) - P95_WEIGHT * math.log(result.observer_latency.p95)


def best_of(results: list[PointResult]) -> PointResult:
    """A sweep's best point: the highest rate, the most robots, or at one load the lowest p95."""

    def keeps_up(result: PointResult) -> bool:
        return result.open_loop is not None and not result.finding("overloaded")

    results = [result for result in results if not result.invalid] or results
    if all(result.control for result in results):
        return max(results, key=Budget(starved=USUAL_STARVED).rank)
    steady = [result for result in results if keeps_up(result) or not result.open_loop] or results
    fastest = max(steady, key=lambda result: result.rate)
    if fastest.target and not fastest.open_loop:  # past its knee, more load only adds latency
        return max(
            (each for each in steady if each.settings.target == fastest.settings.target), key=merit
        )
    if not keeps_up(fastest):
        return fastest
    load = ("rate", "states_per_request")
    equals = [r for r in steady if r.values_of(load) == fastest.values_of(load)]
    return min(equals, key=lambda result: result.observer_latency.p95)
