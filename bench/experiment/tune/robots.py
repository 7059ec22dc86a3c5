"""`tune --starved`: the most robots that one server keeps moving.

One trial shows the costs. A replay of those picks the batching and the refill, and guesses the
fleet. Further trials close in on its size, and the largest then has to hold for longer.
"""

import math
from collections.abc import Iterator
from dataclasses import replace

from bench.analysis.findings.fleet_forecast import FleetForecast
from bench.analysis.findings.forecast import Forecaster
from bench.analysis.result import PointResult
from bench.analysis.verdicts.ranking import Budget
from bench.analysis.verdicts.tuned import Search
from bench.analysis.verdicts.tuned_robots import is_fresher
from bench.errors import BadInput
from bench.experiment.tune.predictor import Trial
from bench.plan import changes, limits
from bench.plan.robot import useful_refills
from bench.plan.search_space import Space
from bench.plan.settings import USUAL_WAIT_MS, Point
from bench.plan.sweep import FLEET_SIZES, Plan

HOLDS_S = 30.0
_FIRST_FLEET = 32
_FIRST_STEP, _BLIND_STEP, _CLOSE_ENOUGH = 1.04, 2.0, 1.03  # times as many robots


def plan_for_robots(plan: Plan, has_budget: bool) -> Plan:
    """The plan with the fleet of its first trials."""
    if not has_budget:
        raise BadInput("to tune for robots, give their budget, such as --starved 0.01")
    if not all(point.control_hz for point in plan.points):
        raise BadInput("--starved is for robots; give their rate, such as --control_hz 30")
    if listed := [name for name in plan.swept if name in FLEET_SIZES]:
        raise BadInput(
            f"--starved finds the number of robots, so it takes no list of --{listed[0]}"
        )
    points = []
    for point in plan.points:
        is_sized = "observers" in plan.named or "world_size" in plan.named
        point = point if is_sized else changes.apply(point, {"observers": point.agents})
        points.append(replace(point, in_flight=math.ceil(_FIRST_FLEET / point.observers)))
    return replace(plan, points=tuple(points))


def next_to_hold(search: Search) -> Point | None:
    """The next fleet that must hold for longer, or None once the answer is known.

    That is the largest which may still win, and then the largest with fresher actions.
    """
    budget, held = search.budget, [each for each in search.finals if search.is_kept(each)]
    best = max(held, key=budget.rank).settings if held else None
    candidates = []
    for trial in filter(budget.seems_kept, search.trials):
        point = replace(trial.settings, duration_s=max(trial.settings.duration_s or 0, HOLDS_S))
        own = [each for each in search.finals if _line_of(each.settings) == _line_of(point)]
        if own:  # each step down is twice as long as the last
            last = own[-1].settings.in_flight
            fewer = min(math.floor(last / _CLOSE_ENOUGH ** (2 ** (len(own) - 1))), last - 1)
            point = replace(point, in_flight=0 if search.is_kept(own[-1]) else fewer)
        candidates += [point] if point.in_flight else []
    if best and not any(each.robots > best.robots for each in candidates):
        fresher = [each.settings.robots for each in held if is_fresher(each.settings, best)]
        candidates = [p for p in candidates if is_fresher(p, best) and not fresher]
    return max(candidates, key=lambda each: each.robots, default=None)


class LargestFleet:
    """Chooses trials. A line is all settings but the number of robots."""

    def __init__(self, space: Space, budget: Budget) -> None:
        self._space, self._budget = space, budget
        self._guesses: dict[Point, list[tuple[Point, float]]] = {}
        self._failed: list[Point] = []

    def rule_out(self, failed: Point, ran_out_of_memory: bool) -> None:
        self._failed.append(failed)

    def next_point(self, trials: list[Trial]) -> Point | None:
        by_point = {trial.point: trial for trial in trials}
        wanted = []
        for first in self._space.given:
            if first in self._failed:
                continue
            if first not in by_point:
                return first
            if first not in self._guesses:
                self._guesses[first] = list(self._guess(by_point[first]))
            for guess, step in self._guesses[first]:
                own = [t.result for t in trials if _line_of(t.point) == _line_of(guess)]
                if point := self._next_on_line(guess, step, own):
                    wanted.append((len(own), point))
        return min(wanted, key=lambda each: each[0])[1] if wanted else None

    def _guess(self, first: Trial) -> Iterator[tuple[Point, float]]:
        """The best fleets at the given refill and at any, each with a first step from there."""
        point, starved = first.point, self._budget.starved or 0
        found: list[Point | None] = []
        if point.served and first.workloads:
            overheads = Forecaster(first.result, point, first.workloads).overheads(0, point)
            p95_s = min(self._budget.limits_s.values(), default=math.inf)
            forecast = FleetForecast(first.workloads[0], overheads, p95_s)
            refills = useful_refills(point.chunk)
            for each in [[point.refill], *[refills] * ("refill" in self._space.free)]:
                found.append(forecast.best_of(self._lines(first, forecast, each), starved))
        guesses = [self._allowed(each) for each in dict.fromkeys(found) if each]
        yield from ((guess, _FIRST_STEP) for guess in guesses)
        if not guesses:
            is_free = "max_wait_ms" in self._space.free
            yield replace(point, max_wait_ms=0.0) if is_free else point, _BLIND_STEP

    def _lines(self, first: Trial, forecast: FleetForecast, refills: list[int]) -> Iterator[Point]:
        point, free = first.point, self._space.free
        sizes: list[int | None] = [point.max_batch]
        if "max_batch" in free and point.batch:
            largest = first.result.resolved.largest_batch or math.inf
            sizes = [size for size in forecast.batch_limits(point) if size <= largest] or sizes
        waits = [0.0, USUAL_WAIT_MS] if "max_wait_ms" in free else [point.max_wait_ms]
        for refill in dict.fromkeys(refills):
            for size in sizes:
                for wait in waits:
                    yield changes.apply(
                        point, {"refill": refill, "max_batch": size, "max_wait_ms": wait}
                    )

    def _next_on_line(self, guess: Point, step: float, own: list[PointResult]) -> Point | None:
        """Steps that double until one fleet is kept and another is not, and then bisection."""
        sizes = {each.settings.in_flight: self._budget.seems_kept(each) for each in own}
        sizes |= {p.in_flight: False for p in self._failed if _line_of(p) == _line_of(guess)}
        if not sizes:
            return guess
        low = max((size for size, is_kept in sizes.items() if is_kept), default=0)
        high = min((size for size in sizes if size > low), default=0)
        step = min(step ** (2 ** (len(sizes) - 1)), _BLIND_STEP**2)
        if not high:
            size = max(round(low * step), low + 1)
        elif not low:
            size = min(round(high / step), high - 1) or min(high - 1, 1)
        else:
            size = (low + high) // 2 if high > low * _CLOSE_ENOUGH else low
        point = self._allowed(replace(guess, in_flight=size)) if size else None
        return point if point and point.in_flight not in sizes else None

    def _allowed(self, point: Point) -> Point:
        """With no more robots than a plan may have."""
        point = replace(point, in_flight=min(point.in_flight, limits.SLOTS // point.observers))
        while point.in_flight > 1 and not changes.is_valid(point, {}, self._space.options):
            point = replace(point, in_flight=point.in_flight // 2)
        return point


def _line_of(point: Point) -> Point:
    return replace(point, in_flight=1)
