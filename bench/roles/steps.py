"""Find where a model's cost jumps from one batch size to the next."""

from collections.abc import Callable
from statistics import median

from bench.store.curve import is_step

_CONFIRMATIONS = 5


def find_step(
    low: int, high: int, costs: tuple[float, float], cost_of: Callable[[int], float]
) -> int | None:
    """The size just below a step between `low` and `high`, whose `costs` are known.

    A steady rise is spread over both halves of a range, and a step lies in one, so this follows
    the half that rises more.
    """
    low_cost, high_cost = costs
    while high - low > 1 and is_step(low, low_cost, high_cost):
        middle = (low + high) // 2
        cost = cost_of(middle)
        if cost - low_cost > high_cost - cost:
            high, high_cost = middle, cost
        else:
            low, low_cost = middle, cost
    if not is_step(low, low_cost, high_cost):
        return None
    # In turns, since a machine that slowed down during the search looks like a step too.
    below, above = zip(*((cost_of(low), cost_of(high)) for _ in range(_CONFIRMATIONS)))
    return low if is_step(low, median(below), min(above)) else None
