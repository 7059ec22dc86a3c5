"""What a setting that was not tried would give: the findings' forecast, corrected by the trials.

A forecast replays one trial's think times and the model's cost curve under other settings. It
cannot predict what `threads` or `compile` would do, so trials that differ in such a setting, or in
their transport, are separate families.
"""

import math
from dataclasses import asdict, dataclass, replace

from bench.analysis.findings.forecast import Forecast, Forecaster
from bench.analysis.metrics.workload import Workload
from bench.analysis.result import PointResult
from bench.analysis.verdicts.ranking import Budget
from bench.experiment.tune.regression import GaussianProcess, Kernel, Normal, Observation
from bench.plan.settings import Point, Tag, names_of
from bench.store.curve import Curve

_PREDICTABLE = names_of(Tag.FORECAST)
_RATE = Kernel(bias_std=0.3, rbf_std=0.15, noise_std=0.03)  # of its logarithm
_LATENCY = Kernel(bias_std=0.5, rbf_std=0.3, noise_std=0.1)  # of its logarithm
_STEADY = Kernel(bias_std=0.2, rbf_std=0.7, noise_std=0.2)  # of 1 if a load is served, else -1
_DISTURBED = 0.1  # how much a trial counts if other programs ran beside it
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
    rate: Normal  # the logarithm of states/s
    latency: Normal  # the logarithm of the share of the budget used, or without one of the p95
    steady_chance: float


def family_of(point: Point) -> tuple[tuple[str, object], ...]:
    """The settings whose effect a forecast cannot predict. Trials that share them are a family."""
    return tuple((name, value) for name, value in asdict(point).items() if name not in _PREDICTABLE)


def cost_settings(point: Point) -> tuple[tuple[str, object], ...]:
    """Equal for points that share a cost curve."""
    return family_of(replace(point, transport="rpc" if point.served else "local"))


def latency_of(result: PointResult, budget: Budget) -> float:
    return math.log(budget.use(result) or result.observer_latency.p95)


class Predictor:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._families: dict[object, _Family] = {}
        self._forecasters: dict[tuple[int, int], Forecaster] = {}  # each keeps its replays

    def learn(self, trials: list[Trial]) -> None:
        self._families = {}
        for key in dict.fromkeys(family_of(trial.point) for trial in trials):
            own = [trial for trial in trials if family_of(trial.point) == key]
            anchor = self._anchor_of(own)
            forecaster = self._forecaster(anchor, _widest(anchor.point, trials))
            self._families[key] = _Family(own, anchor, forecaster, self._budget)

    def knows(self, point: Point) -> bool:
        return family_of(point) in self._families

    def predict(self, point: Point, like: Point) -> Prediction:
        """A point whose family has no trial yet is predicted from the family of `like`."""
        if self.knows(point):
            return self._families[family_of(point)].predict(point)
        substitute = replace(like, **{name: getattr(point, name) for name in _PREDICTABLE})
        if point.served and like.served:
            substitute = replace(substitute, transport=point.transport)
        is_comparable = (
            point.agents == like.agents and point.states_per_request == like.states_per_request
        )
        return self._families[family_of(like)].predict(substitute if is_comparable else like)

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


def _rate_kernel(result: PointResult) -> Kernel:
    """If workers mostly think, a wrong forecast of the server changes their rate little."""
    if not result.settings.waits_for_each_reply:
        return _RATE
    latency_s = sum(result.stages_s.means().values())
    share = max(latency_s / (latency_s + result.think_s.mean), 0.25)
    return replace(_RATE, rbf_std=_RATE.rbf_std * share)


class _Family:
    def __init__(
        self, trials: list[Trial], anchor: Trial, forecaster: Forecaster | None, budget: Budget
    ) -> None:
        self._anchor, self._forecaster = anchor.result, forecaster
        self._unit_us = min(budget.limits_s.values(), default=1) * 1e6
        # A real machine adds to every latency, however short, what no replay shows.
        unexplained_us = [
            math.exp(latency_of(t.result, budget)) * self._unit_us - self._forecast(t.point).p95_us
            for t in trials
            if budget.is_steady(t.result)
        ]
        self._jitter_us = max(min(unexplained_us, default=0), 0)
        rates, latencies, steadiness = [], [], []
        for result in (trial.result for trial in trials):
            features, rate, latency, steady = self._expect(result.settings)
            is_steady = budget.is_steady(result)
            weight = result.repeats * (_DISTURBED if result.finding("machine_busy") else 1)
            steadiness.append(Observation(features, (1 if is_steady else -1) - steady, weight))
            rates.append(Observation(features, math.log(result.rate) - rate, weight))
            if is_steady and steady > 0:  # an overloaded latency depends only on the run's length
                error = latency_of(result, budget) - latency
                latencies.append(Observation(features, error, weight))
        self._rates = GaussianProcess(rates, _rate_kernel(anchor.result))
        self._latencies = GaussianProcess(latencies, _LATENCY)
        self._steadiness = GaussianProcess(steadiness, _STEADY)
        self._can_be_unsteady = bool(
            anchor.point.rate or (budget.limits_s and anchor.point.is_emulated)
        )

    def predict(self, point: Point) -> Prediction:
        features, rate, latency, steady = self._expect(point)
        unsteady_chance = self._steadiness.correct(steady, features).cdf(0)
        log_rate = self._rates.correct(rate, features)
        if point.rate:  # an open loop is either served in full or overloaded
            log_rate = Normal(math.log(point.rate * self._states_per_request()), 0)
        return Prediction(
            rate=log_rate,
            latency=self._latencies.correct(latency, features),
            steady_chance=1 - unsteady_chance if self._can_be_unsteady else 1,
        )

    def _states_per_request(self) -> float:
        return self._anchor.states_per_s / self._anchor.requests_per_s

    def _forecast(self, point: Point) -> Forecast:
        if self._forecaster:
            return self._forecaster.forecast(point)
        p95_us = self._anchor.observer_latency.p95 * 1e6
        return Forecast(point.rate or self._anchor.requests_per_s, p95_us, point.batch_limit())

    def _expect(self, point: Point) -> tuple[list[float], float, float, float]:
        """The point's features, and its forecast rate, latency and steadiness."""
        forecast = self._forecast(point)
        latency = math.log(max(forecast.p95_us + self._jitter_us, 1) / self._unit_us)
        forward_ms = self._anchor.stages_s.means()["forward"] * 1e3
        wait_ms = forward_ms if point.max_wait_ms == "auto" else point.max_wait_ms
        # Settings that batch alike are near each other, however differently they are written.
        # Each divisor is the difference at which two settings stop being similar.
        features = [
            math.log(forecast.requests_per_batch) / 0.7,
            latency,
            point.overlap / 0.6,
            math.log(point.rate or point.in_flight) / 1.5,
            math.log(point.observers) / 0.7,
            math.log1p(wait_ms / max(forward_ms, 0.01)) / 4,
            math.log(point.batch_limit()) / 5,
        ]
        keeps_up = forecast.requests_per_s >= _KEEPS_UP * (point.rate or 0)
        rate = math.log(forecast.requests_per_s * self._states_per_request())
        return features, rate, latency, 1 if keeps_up else -1
