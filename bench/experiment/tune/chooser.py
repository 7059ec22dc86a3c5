"""Choose the next trial: the setting that is expected to improve most on the best so far."""

from collections.abc import Callable

from bench.analysis.verdicts.ranking import P95_WEIGHT, Budget
from bench.experiment.tune.predictor import Prediction, Predictor, Trial, known_curve, latency_of
from bench.experiment.tune.regression import Normal
from bench.plan.search_space import Space
from bench.plan.settings import Point

Improvement = Callable[[Point], float]  # what a trial of a point is expected to gain
_BEST_TRIALS = 2  # how many of the best trials the search for the next one starts from
_LEAST_IMPROVEMENT = 0.004  # as a share of the rate; with less, the search ends
_LOADS_IN_VAIN = 2  # heavier ones than the best, after which a target is spared the rest
# How far off a prediction may be for a value that no trial had, and for a new combination of them.
_NEW_VALUE_STD, _NEW_COMBINATION_STD = 0.3, 0.1
# The chance that a predicted latency is far off, and the logarithm of how far.
_OUTLIER_CHANCE, _OUTLIER_STD = 0.25, 0.6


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
        if plain := self._plain_wait(ranked):
            return plain
        improvement, least = self._improvement_over(best)
        starts = [trial.point for trial in ranked[:_BEST_TRIALS]]
        starts += filter(None, (self._advised(trial) for trial in ranked[:_BEST_TRIALS]))
        # Another load may need other batches, so each is a start of its own.
        for name in self._space.listed:
            starts += self._space.along(best.point, name, None)
        found = [self._hill_climb(start, improvement) for start in dict.fromkeys(starts)]
        chosen = max(found, key=improvement)
        return chosen if improvement(chosen) >= least else None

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

    def _hill_climb(self, point: Point, improvement: Improvement) -> Point:
        """Change one setting at a time, while that raises the expected improvement."""
        curve = known_curve(point, self._trials) or known_curve(self._trials[0].point, self._trials)
        for _ in range(3):
            before = point
            for name in self._space.free:
                point = max([point, *self._space.along(point, name, curve)], key=improvement)
            if point == before:
                break
        return point

    def _improvement_over(self, best: Trial) -> tuple[Improvement, float]:
        """What a trial of each point is expected to gain, and the least that is worth one."""
        budget, known = self._budget, dict[Point, float]()
        is_kept = budget.seems_kept(best.result)
        # The best trial was probably a lucky one, so beat what the others say of it too.
        to_beat = _merit(self._predict(best.point, best.point)).mean

        def gain(point: Point, predicted: Prediction) -> float:
            in_budget = self._chance_in_budget(point, predicted.latency)
            excess = _merit(predicted).expected_improvement(to_beat)
            if is_kept:
                return in_budget * excess
            # Any setting that keeps the budget is a gain. Failing that, so is one that is nearer.
            speed = Normal(-predicted.latency.mean, predicted.latency.std)
            nearer = speed.expected_improvement(-latency_of(best.result, budget))
            return in_budget * (1 + excess) + min(nearer, 1) / 10

        def improvement(point: Point) -> float:
            if point not in known and self._is_candidate(point):
                predicted = self._predict(point, best.point)
                known[point] = predicted.steady_chance * gain(point, predicted)
            return known.get(point, -1)

        # Open loops that keep up differ only in their p95, which counts for little in a merit.
        is_a_tie_break = is_kept and best.point.rate
        return improvement, _LEAST_IMPROVEMENT * (10 * P95_WEIGHT if is_a_tie_break else 1)

    def _chance_in_budget(self, point: Point, latency: Normal) -> float:
        """One stall can double a trial's p95, so a load is not given up after one miss."""
        if not self._budget.limits_s:
            return 1
        misses = sum(
            load_of(trial.point) == load_of(point) and not self._budget.seems_kept(trial.result)
            for trial in self._trials
        )
        outlier_chance = _OUTLIER_CHANCE / max(misses, 1) ** 2
        outlier = latency.widened(_OUTLIER_STD)
        return (1 - outlier_chance) * latency.cdf(0) + outlier_chance * outlier.cdf(0)

    def _predict(self, point: Point, like: Point) -> Prediction:
        predicted = self._predictor.predict(point, like)
        if self._predictor.knows(point):
            return predicted
        is_new = any(
            all(getattr(trial.point, name) != getattr(point, name) for trial in self._trials)
            for name in (*self._space.listed, "cuda_graphs")
        )
        uncertainty = _NEW_VALUE_STD if is_new else _NEW_COMBINATION_STD
        return Prediction(
            rate=predicted.rate.widened(0 if point.rate else uncertainty),
            latency=predicted.latency.widened(uncertainty),
            steady_chance=max(predicted.steady_chance, uncertainty),
        )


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
        in_vain = {
            load_of(each) for each in tried if load_of(best.point) < load_of(each) < load_of(point)
        }
        return point if len(in_vain) < _LOADS_IN_VAIN else None


def load_of(point: Point) -> float:
    return point.rate or point.observers * point.in_flight


def _merit(predicted: Prediction) -> Normal:
    rate, latency = predicted.rate, predicted.latency
    return Normal(rate.mean - P95_WEIGHT * latency.mean, rate.std).widened(P95_WEIGHT * latency.std)
