"""Learn how wrong a forecast is from a few trials: a Gaussian process on its errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Belief:
    """A normal distribution."""

    mean: float
    spread: float

    def chance_below(self, limit: float) -> float:
        return _normal_share((limit - self.mean) / self.spread)

    def expected_excess(self, over: float) -> float:
        """The mean of how far it lies above `over`, counting as 0 where it does not."""
        gap = (self.mean - over) / self.spread
        density = math.exp(-gap * gap / 2) / math.sqrt(2 * math.pi)
        return self.spread * (gap * _normal_share(gap) + density)


def _normal_share(below: float) -> float:
    return math.erfc(-below / math.sqrt(2)) / 2


@dataclass(frozen=True)
class Doubt:
    """The usual size of a forecast's errors, by their kind."""

    everywhere: float
    nearby: float  # shared by settings whose features are within about 1 of each other
    noise: float  # of one measurement


@dataclass(frozen=True)
class Observed:
    features: Sequence[float]
    error: float  # what was measured, less the forecast
    weight: float  # 1 for a single measurement


class Errors:
    def __init__(self, observed: list[Observed], doubt: Doubt) -> None:
        self._doubt, self._places = doubt, np.array([each.features for each in observed])
        self._errors = np.array([each.error for each in observed])
        if observed:
            shared = np.array([self._covariance(place) for place in self._places])
            noise = np.diag([doubt.noise**2 / each.weight for each in observed])
            self._inverse = np.linalg.inv(shared + noise)

    def correct(self, forecast: float, features: Sequence[float]) -> Belief:
        variance = self._doubt.everywhere**2 + self._doubt.nearby**2
        if not len(self._errors):
            return Belief(forecast, math.sqrt(variance))
        shared = self._covariance(np.array(features))
        weights = self._inverse @ shared
        left = max(variance - weights @ shared, 1e-12)
        return Belief(forecast + float(weights @ self._errors), math.sqrt(left))

    def _covariance(self, place: np.ndarray) -> np.ndarray:
        closeness = np.exp(-((self._places - place) ** 2).sum(1) / 2)
        return np.asarray(self._doubt.everywhere**2 + self._doubt.nearby**2 * closeness)
