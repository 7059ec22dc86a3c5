"""Find where a model's cost jumps from one batch size to the next."""

import itertools
from collections.abc import Callable
from statistics import median

from bench.store.curve import is_step

_CONFIRMATIONS = 5
_LONGEST_SEARCHED_NS = 50_000_000  # with slower calls, the search would outlast the load
_CALLS = 3


def with_steps(
    costs_ns: list[tuple[int, int]], sizes: list[int], time_ns: Callable[[int], int]
) -> list[tuple[int, int]]:
    """Adds the sizes on both sides of any step between those timed. Only `sizes` may be run."""

    def cost_at(place: int) -> float:
        return median(time_ns(sizes[place - 1]) for _ in range(_CALLS))

    found = dict(costs_ns)
    for (low, low_ns), (high, high_ns) in itertools.pairwise(costs_ns):
        if low in sizes and high in sizes and high_ns <= _LONGEST_SEARCHED_NS:
            places = sizes.index(low) + 1, sizes.index(high) + 1
            if below := find_step(*places, (low_ns, high_ns), cost_at):
                found |= {sizes[place - 1]: round(cost_at(place)) for place in (below, below + 1)}
    return sorted(found.items())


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
