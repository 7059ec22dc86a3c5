"""Choose the next trial: climb from the best so far, by what a replay expects of each setting."""

import functools
import math
from collections.abc import Callable, Sequence

from bench.analysis.verdicts.ranking import P95_WEIGHT, Budget
from bench.experiment.tune.predictor import Prediction, Predictor, Trial, known_curve, latency_of
from bench.plan.search_space import Space
from bench.plan.settings import Point, Tag, names_of

# Higher is better. The first part is one of these, and the second the merit or the nearness.
Score = tuple[int, float]
_TRIED, _UNKNOWN, _OVER_BUDGET, _WITHIN_BUDGET = range(4)
_BEST_TRIALS = 2  # how many of the best trials the climb to the next one starts from
_LEAST_GAIN = 0.004  # as a share of the rate; with less, the search ends
_DOUBT = 1.15  # a latency that is within this factor of the budget may end on either side
_MOST_IN_DOUBT = 7  # trials of a load that is near the budget or over it
_LOADS_IN_VAIN = 2  # heavier ones than the best, after which a target is spared the rest


class Chooser:
    def __init__(self, space: Space, budget: Budget) -> None:
        self._space, self._budget, self._predictor = space, budget, Predictor(budget)
        self._trials: list[Trial] = []
        self._ruled_out: list[Callable[[Point], bool]] = []

    def rule_out(self, failed: Point, ran_out_of_memory: bool) -> None:
        """Never choose that failed point again, nor others that share its likely cause."""
        is_new = {
            name: all(getattr(trial.point, name) != getattr(failed, name) for trial in self._trials)
            for name in ("cuda_graphs", "overlap", *self._space.listed)
        }
        suspects = [name for name in is_new if is_new[name]]
        largest = max(trial.point.batch_limit() for trial in self._trials)
        if ran_out_of_memory and failed.batch_limit() > largest:
            self._ruled_out.append(lambda point: point.batch_limit() >= failed.batch_limit())
        elif suspects:
            self._ruled_out.append(
                lambda p: all(getattr(p, n) == getattr(failed, n) for n in suspects)
            )
        else:
            self._ruled_out.append(lambda point: point == failed)

    def next_point(self, trials: list[Trial]) -> Point | None:
        """The point to try next, or None if no point is worth a trial."""
        if not trials:
            return self._space.given[0]
        self._trials = trials
        self._predictor.learn(trials)
        ranked = sorted(trials, key=lambda trial: self._budget.rank(trial.result), reverse=True)
        best = ranked[0]
        if len(trials) == 1 and (second := self._second(best)):
            return second
        # Settings such as `cuda_graphs` are tried on the best server, even if `local` is ahead.
        server = next((trial for trial in ranked if trial.point.served), best)
        return (
            self._new_value(best, self._space.listed)
            or self._plain_wait(ranked)
            or self._new_value(server, self._space.free)
            or self._best_expected(ranked)
            or self._lighter_load(best)
        )

    def _second(self, first: Trial) -> Point | None:
        """What the findings advise, on the other transport if there is one."""
        point = self._advised(first) or first.point
        if "transport" in self._space.listed and point.transport == first.point.transport:
            point = next(iter(self._space.along(point, "transport", None)), point)
        return point if self._is_candidate(point) else None

    def _plain_wait(self, ranked: list[Trial]) -> Point | None:
        """`auto` and no wait are each tried once, whatever is expected: most users will set one."""
        served = [trial.point for trial in ranked if trial.point.served and trial.point.batch]
        served.sort(key=lambda point: point.transport.startswith("rpc"))
        for wait in ("auto", 0.0) if served and "max_wait_ms" in self._space.free else ():
            tried = (p.max_wait_ms for p in served if p.transport == served[0].transport)
            point = self._space.moved(served[0], {"max_wait_ms": wait})
            if wait not in tried and point and self._is_candidate(point):
                return point
        return None

    def _advised(self, trial: Trial) -> Point | None:
        changes = next((each.changes for each in trial.result.findings if each.changes), {})
        return self._space.moved(trial.point, dict(changes))

    def _is_candidate(self, point: Point) -> bool:
        is_tried = any(trial.point == point for trial in self._trials)
        return not is_tried and not any(rule(point) for rule in self._ruled_out)

    def _new_value(self, start: Trial, names: Sequence[str]) -> Point | None:
        """Each value of a setting that no forecast knows, such as `threads`, gets one trial."""
        for name in names:
            if name not in names_of(Tag.FORECAST):
                tried = [getattr(trial.point, name) for trial in self._trials]
                for point in self._space.along(start.point, name, None):
                    if getattr(point, name) not in tried and self._is_candidate(point):
                        return point
        return None

    def _best_expected(self, ranked: list[Trial]) -> Point | None:
        """The best that any climb reaches, if that is expected to beat the best trial."""
        best, score = ranked[0], functools.cache(self._score)
        starts = [trial.point for trial in ranked[:_BEST_TRIALS]]
        starts += filter(None, (self._advised(trial) for trial in ranked[:_BEST_TRIALS]))
        starts += self._neighbours(best.point)  # another load may need other batches
        chosen = max((self._climb(start, score) for start in dict.fromkeys(starts)), key=score)
        kind, value = score(chosen)
        if not self._budget.seems_kept(best.result):
            is_nearer = kind == _OVER_BUDGET and -value < self._budget.use(best.result)
            return chosen if kind == _WITHIN_BUDGET or is_nearer else None
        # The best trial may have been a lucky one, so both sides are forecasts.
        to_beat = self._predictor.predict(best.point)
        if not best.point.served:  # `local` has no forecast, so take a little less than its rate
            to_beat = Prediction(best.result.rate / _DOUBT, latency_of(best.result, self._budget))
        least = _LEAST_GAIN * (
            10 * P95_WEIGHT if best.point.rate else 1
        )  # open loops differ in p95
        alike = [trial for trial in ranked if trial.point.load == best.point.load]
        if self._is_near_budget(best) and len(alike) < _MOST_IN_DOUBT:
            least = -math.log(_DOUBT)  # a setting that is about as fast may have more room
        is_better = not to_beat or value > _merit(to_beat) + least
        return chosen if kind == _WITHIN_BUDGET and is_better else None

    def _lighter_load(self, best: Trial) -> Point | None:
        """A best trial near its budget may miss it when measured afresh, so find a safer one."""
        load = best.point.load
        lighter = [point for point in self._neighbours(best.point) if point.load < load]
        if not lighter or not self._is_near_budget(best):
            return None
        point = max(lighter, key=lambda each: each.load)
        if any(trial.point.load == point.load for trial in self._trials):
            return None
        point = self._climb(point, functools.cache(self._score))
        return point if self._is_candidate(point) else None

    def _is_near_budget(self, trial: Trial) -> bool:
        return self._budget.use(trial.result) * _DOUBT > 1

    def _neighbours(self, point: Point) -> list[Point]:
        """The points with another value of one listed setting."""
        return [
            each for name in self._space.listed for each in self._space.along(point, name, None)
        ]

    def _climb(self, point: Point, score: Callable[[Point], Score]) -> Point:
        """Change one setting at a time, while that raises the score."""
        curve = known_curve(point, self._trials) or known_curve(self._trials[0].point, self._trials)
        for _ in range(3):
            before = point
            for name in self._space.free:
                point = max([point, *self._space.along(point, name, curve)], key=score)
            if point == before:
                break
        return point

    def _score(self, point: Point) -> Score:
        if not self._is_candidate(point):
            return _TRIED, 0
        misses = sum(
            trial.point.load == point.load and not self._budget.seems_kept(trial.result)
            for trial in self._trials
        )
        if not (expected := self._predictor.predict(point)):
            return _UNKNOWN, 0
        if misses >= _MOST_IN_DOUBT or (self._budget.limits_s and expected.latency > _DOUBT):
            return _OVER_BUDGET, -expected.latency
        return _WITHIN_BUDGET, _merit(expected)


class RisingLoad:
    """For a target, whose costs no forecast knows: heavier loads in turn, while they gain."""

    def __init__(self, space: Space, budget: Budget) -> None:
        self._points, self._budget = list(space.given), budget

    def rule_out(self, failed: Point, ran_out_of_memory: bool) -> None:
        self._points.remove(failed)

    def next_point(self, trials: list[Trial]) -> Point | None:
        tried = [trial.point for trial in trials]
        point = next((each for each in self._points if each not in tried), None)
        if not (point and trials):
            return point
        best = max(trials, key=lambda trial: self._budget.rank(trial.result))
        in_vain = {each.load for each in tried if best.point.load < each.load < point.load}
        return point if len(in_vain) < _LOADS_IN_VAIN else None


def _merit(expected: Prediction) -> float:
    return math.log(expected.rate) - P95_WEIGHT * math.log(expected.latency)
