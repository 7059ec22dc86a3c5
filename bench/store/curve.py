"""A device's cost for each batch size: what `forward` saves and `--device sim:FILE` replays."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    name: str
    sizes: list[int]
    forward_us: list[float]

    def __post_init__(self) -> None:
        if not self.sizes or self.sizes != sorted(set(self.sizes)):
            raise ValueError("a curve needs batch sizes, in rising order")
        if len(self.forward_us) != len(self.sizes):
            raise ValueError("a curve needs one cost for each batch size")

    def cost_us(self, size: int) -> float:
        """Linear between the sizes, flat below the first, and never falling past the last."""
        if size <= self.sizes[0] or len(self.sizes) == 1:
            return self.forward_us[0]
        high = min(bisect.bisect_left(self.sizes, size), len(self.sizes) - 1)
        rise = self.forward_us[high] - self.forward_us[high - 1]
        slope = rise / (self.sizes[high] - self.sizes[high - 1])
        if size > self.sizes[-1]:
            slope = max(slope, 0)
        return self.forward_us[high] + slope * (size - self.sizes[high])
