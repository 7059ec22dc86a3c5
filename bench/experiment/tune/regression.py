"""Learn how wrong a forecast is from a few trials: a Gaussian process on its errors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Normal:
    mean: float
    std: float

    def cdf(self, value: float) -> float:
        return math.erfc((self.mean - value) / self.std / math.sqrt(2)) / 2

    def expected_improvement(self, best: float) -> float:
        """The mean of max(value - best, 0)."""
        gap = (self.mean - best) / self.std
        density = math.exp(-gap * gap / 2) / math.sqrt(2 * math.pi)
        return self.std * (gap * Normal(0, 1).cdf(gap) + density)

    def widened(self, std: float) -> "Normal":
        """With a further, independent error of that size."""
        return replace(self, std=math.hypot(self.std, std))


@dataclass(frozen=True)
class Kernel:
    """The usual size of each kind of error in a forecast."""

    bias_std: float  # shared by all settings
    rbf_std: float  # shared by settings whose features are within about 1 of each other
    noise_std: float  # of one measurement


@dataclass(frozen=True)
class Observation:
    features: Sequence[float]
    error: float  # what was measured, less the forecast
    weight: float  # 1 for a single measurement


class GaussianProcess:
    def __init__(self, observations: list[Observation], kernel: Kernel) -> None:
        self._kernel, self._features = kernel, np.array([each.features for each in observations])
        self._errors = np.array([each.error for each in observations])
        if observations:
            covariance = np.array([self._covariance(row) for row in self._features])
            noise = np.diag([kernel.noise_std**2 / each.weight for each in observations])
            self._inverse = np.linalg.inv(covariance + noise)

    def correct(self, forecast: float, features: Sequence[float]) -> Normal:
        """The forecast plus the posterior of its error."""
        variance = self._kernel.bias_std**2 + self._kernel.rbf_std**2
        if not len(self._errors):
            return Normal(forecast, math.sqrt(variance))
        covariance = self._covariance(np.array(features))
        weights = self._inverse @ covariance
        variance = max(variance - weights @ covariance, 1e-12)
        return Normal(forecast + float(weights @ self._errors), math.sqrt(variance))

    def _covariance(self, features: np.ndarray) -> np.ndarray:
        rbf = np.exp(-((self._features - features) ** 2).sum(1) / 2)
        return np.asarray(self._kernel.bias_std**2 + self._kernel.rbf_std**2 * rbf)
