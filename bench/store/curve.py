"""A device's cost for each batch size: what `forward` saves and `--device sim:FILE` replays."""

import bisect
from dataclasses import dataclass


@dataclass(frozen=True)
class Curve:
    name: str
    sizes: list[int]
    forward_us: list[float]
    # For each size, the part of its cost that the agent spends launching, and so cannot overlap.
    host_us: list[float] | None = None
    # What identifies the model that was measured, where that is known.
    state: str | None = None
    reply: str | None = None
    parameters: int | None = None

    def __post_init__(self) -> None:
        if not self.sizes or self.sizes != sorted(set(self.sizes)):
            raise ValueError("a curve needs batch sizes, in rising order")
        if {len(self.forward_us), len(self.host_us or self.sizes)} != {len(self.sizes)}:
            raise ValueError("a curve needs one cost for each batch size")

    @property
    def names_its_model(self) -> bool:
        return bool(self.state or self.reply) or self.parameters is not None

    def cost_us(self, size: int) -> float:
        return interpolate(self.sizes, self.forward_us, size)

    def state_cost_us(self, size: int) -> float:
        """What each state costs in a batch of that size. Never 0."""
        return max(self.cost_us(size), 0.01) / size

    def host_cost_us(self, size: int) -> float:
        if not self.host_us:
            return 0.0
        return min(interpolate(self.sizes, self.host_us, size), self.cost_us(size))


def interpolate(sizes: list[int], costs: list[float], size: int) -> float:
    """Linear between the sizes, flat below the first, and never falling past the last."""
    if size <= sizes[0] or len(sizes) == 1:
        return costs[0]
    high = min(bisect.bisect_left(sizes, size), len(sizes) - 1)
    slope = (costs[high] - costs[high - 1]) / (sizes[high] - sizes[high - 1])
    if size > sizes[-1]:
        slope = max(slope, 0)
    return costs[high] + slope * (size - sizes[high])


def is_step(size: int, cost: float, next_cost: float) -> bool:
    """Whether the cost rises by 15% after `size`, and by more than 3 further states would add."""
    return next_cost - cost > cost * max(0.15, 3 / size)
