"""Percentiles, and intervals over repeats.

Rates and latencies vary by factors, so their intervals are found on logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.analysis.result import Latencies, Percentiles, Times
from bench.analysis.units import number

PERCENTILES = (50, 75, 90, 95, 99)
CONFIDENCE = 0.95
WIDEST = 100  # times; a wider interval is not worth showing


def known(values: np.ndarray) -> np.ndarray:
    missing = ~np.isfinite(values)
    return values[~missing] if missing.any() else values


def percentiles(values: np.ndarray) -> Percentiles | None:
    values = known(values)
    if not len(values):
        return None
    return Percentiles(*np.percentile(values, PERCENTILES).tolist())


def latencies(values: np.ndarray) -> Latencies | None:
    values = known(values)
    if not len(values):
        return None
    return Latencies(*np.percentile(values, (*PERCENTILES, 100)).tolist())


def summary(values: np.ndarray) -> Times | None:
    values = known(values)
    if not len(values):
        return None
    p50, p95 = np.percentile(values, (50, 95)).tolist()
    return Times(float(values.mean()), p50, p95)


@dataclass(frozen=True)
class Estimate:
    value: float
    bounds: tuple[float, float] | None  # None when there are too few repeats to tell

    def describe(self) -> str:
        """The interval in words, for brackets."""
        if self.bounds and self.bounds[1] < WIDEST * self.bounds[0]:
            return " to ".join(map(number, self.bounds))
        return "no useful interval"


def interval(values: Sequence[float]) -> Estimate:
    """The geometric mean, with Student's interval."""
    logs = np.log(values)
    if len(logs) < 2:
        return Estimate(values[0], None)
    return _around(logs.mean(), logs.var(ddof=1) / len(logs), len(logs) - 1, 1)


def ratio(new: Sequence[float], old: Sequence[float], comparisons: int = 1) -> Estimate:
    """new / old with Welch's interval, widened so that all `comparisons` hold together."""
    logs = np.log(new), np.log(old)
    difference = logs[0].mean() - logs[1].mean()
    if min(len(new), len(old)) < 2:
        return Estimate(math.exp(difference), None)
    parts = [max(side.var(ddof=1) / len(side), 1e-30) for side in logs]
    freedom = sum(parts) ** 2 / sum(part**2 / (len(side) - 1) for part, side in zip(parts, logs))
    return _around(difference, sum(parts), freedom, comparisons)


def critical_t(freedom: float, comparisons: int) -> float:
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 1 - (1 - CONFIDENCE) / 2 / comparisons))


def _around(log_value: float, variance: float, freedom: float, comparisons: int) -> Estimate:
    half = min(critical_t(freedom, comparisons) * math.sqrt(variance), 100)
    return Estimate(math.exp(log_value), (math.exp(log_value - half), math.exp(log_value + half)))
