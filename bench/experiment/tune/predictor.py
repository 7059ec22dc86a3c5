"""What a setting that was not tried would give: the findings' forecast, corrected by the trials.

A forecast replays one trial's think times and the model's cost curve under other settings. It
cannot predict what `threads` or `compile` would do, so trials that differ in such a setting, or in
their transport, are separate families.
"""

from dataclasses import asdict, dataclass, replace

from bench.analysis.findings.forecast import Forecaster
from bench.analysis.metrics.workload import Workload
from bench.analysis.result import PointResult
from bench.analysis.verdicts.ranking import Budget
from bench.plan.settings import Point, Tag, names_of
from bench.store.curve import Curve

_PREDICTABLE = names_of(Tag.FORECAST)
_KEEPS_UP = 0.95  # of the offered rate


@dataclass(frozen=True)
class Trial:
    result: PointResult
    workloads: list[Workload]

    @property
    def point(self) -> Point:
        return self.result.settings


@dataclass(frozen=True)
class Prediction:
    rate: float
    latency: float  # the share of the budget that it uses, or without one the p95 in seconds


def family_of(point: Point) -> tuple[tuple[str, object], ...]:
    """The settings whose effect a forecast cannot predict. Trials that share them are a family."""
    return tuple((name, value) for name, value in asdict(point).items() if name not in _PREDICTABLE)


def cost_settings(point: Point) -> tuple[tuple[str, object], ...]:
    """Equal for points that share a cost curve."""
    return family_of(replace(point, transport="rpc" if point.served else "local"))


def latency_of(result: PointResult, budget: Budget) -> float:
    """As a `Prediction` has it."""
    return budget.use(result) or result.observer_latency.p95


class Predictor:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._unit_us = min(budget.limits_s.values(), default=1) * 1e6
        self._families: dict[object, tuple[list[Trial], Forecaster | None]] = {}
        self._forecasters: dict[tuple[int, int], Forecaster] = {}  # each keeps its replays

    def learn(self, trials: list[Trial]) -> None:
        self._families = {}
        for key in dict.fromkeys(family_of(trial.point) for trial in trials):
            own = [trial for trial in trials if family_of(trial.point) == key]
            anchor = self._anchor_of(own)
            own.sort(key=lambda trial: self._budget.rank(trial.result), reverse=True)
            self._families[key] = own, self._forecaster(anchor, _widest(anchor.point, trials))

    def predict(self, point: Point) -> Prediction | None:
        """None if its family has no trial to replay, or if it would not keep up with its load.

        The forecast is scaled by how far off it was for the most similar trial.
        """
        own, forecaster = self._families.get(family_of(point), ([], None))
        if not forecaster:
            return None
        near = min(own, key=lambda trial: _distance(trial.point, point)).result
        new, old = forecaster.forecast(point), forecaster.forecast(near.settings)
        rate = near.rate * new.requests_per_s / old.requests_per_s
        if point.rate:  # an open loop is either served in full or overloaded
            if new.requests_per_s < _KEEPS_UP * point.rate:
                return None
            rate = point.rate * near.states_per_s / near.requests_per_s
        # One stall can double a trial's p95, so a latency is never corrected by a single trial
        # for the worse. What every trial has beyond its forecast is the machine's own jitter.
        steady = [trial.result for trial in own if self._budget.is_steady(trial.result)]
        beyond_us = (
            self._us_of(each) - forecaster.forecast(each.settings).p95_us for each in steady
        )
        jitter_us = max(min(beyond_us, default=0), 0)
        latency_us = (new.p95_us + jitter_us) * min(self._us_of(near) / (old.p95_us + jitter_us), 1)
        return Prediction(rate, max(latency_us, 1) / self._unit_us)

    def _us_of(self, result: PointResult) -> float:
        return latency_of(result, self._budget) * self._unit_us

    def _anchor_of(self, family: list[Trial]) -> Trial:
        """The trial whose overheads are replayed: the first that came near the highest rate.

        A request costs more under a light load, and an overloaded trial shows no steady cost.
        """
        steady = [t for t in family if t.workloads and self._budget.is_steady(t.result)] or family
        highest = max(trial.result.states_per_s for trial in steady)
        return next(trial for trial in steady if trial.result.states_per_s >= highest / 2)

    def _forecaster(self, anchor: Trial, widest: Trial | None) -> Forecaster | None:
        if not (anchor.workloads and anchor.point.served and widest):
            return None
        key = anchor.result.point, widest.result.point
        if key not in self._forecasters:
            batch = round(anchor.result.mean_batch or 1)
            workloads = [
                replace(workload, curve=_scaled(wide.curve, batch, workload.curve.cost_us(batch)))
                for workload, wide in zip(anchor.workloads, widest.workloads)
            ]
            self._forecasters[key] = Forecaster(anchor.result, anchor.point, workloads)
        return self._forecasters[key]


def known_curve(point: Point, trials: list[Trial]) -> Curve | None:
    widest = _widest(point, trials)
    return widest.workloads[0].curve if widest else None


def _widest(point: Point, trials: list[Trial]) -> Trial | None:
    """The trial that shows the most of the point's cost curve."""
    alike = [t for t in trials if t.workloads and cost_settings(t.point) == cost_settings(point)]
    return max(alike, key=lambda trial: trial.workloads[0].curve.sizes[-1], default=None)


def _scaled(curve: Curve, size: int, cost_us: float) -> Curve:
    factor = cost_us / max(curve.cost_us(size), 0.01) if cost_us else 1
    return replace(curve, forward_us=[cost * factor for cost in curve.forward_us])


def _distance(one: Point, other: Point) -> int:
    """How many settings differ. A forecast is least sure of overlap, so that counts twice."""
    differing = sum(getattr(one, name) != getattr(other, name) for name in _PREDICTABLE)
    return differing + (one.overlap != other.overlap)
