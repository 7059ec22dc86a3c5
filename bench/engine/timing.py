"""Time a model at some batch sizes, and find steps: sizes at which its cost jumps."""

import itertools
from collections.abc import Callable, Sequence
from statistics import mean, median
from time import perf_counter_ns
from typing import NamedTuple

from bench.devices.cpu import CpuDevice
from bench.devices.cuda import CudaDevice
from bench.devices.protocol import Device
from bench.store.curve import is_step

TimeNs = Callable[[int], int]  # runs one batch of that size, and returns how long it took
_BLOCKS = 10
_CONFIRMATIONS, _PAUSED_CALLS = 5, 3
_LONGEST_AFTER_RUN_NS = 50_000_000  # with slower calls, further timing would outlast the load


class Effort(NamedTuple):
    """How many calls to make at each size. Past the fewest, calls stop when the budget is spent."""

    fewest: int
    most: int
    budget_ns: int = 0


_WARM_UP = Effort(2, 10, 1_000_000_000)
_FORWARD = Effort(3, 1000, 1_000_000_000)  # for each of the two ways of timing
_FORWARD_SEARCH = Effort(2, 1000, 50_000_000)
_AFTER_RUN = Effort(1, 15, 500_000_000)
_AFTER_RUN_SEARCH = Effort(3, 3)


class CallTimes(NamedTuple):
    whole_ns: int
    submit_ns: int  # the part that keeps the agent from other work
    model_ns: int  # by the device's own stamps


class Timer:
    """Times batches on one device. It calls `on_each` after each, to show progress."""

    def __init__(self, device: Device, on_each: Callable[[], None]) -> None:
        self._device, self._on_each = device, on_each

    def call(self, size: int) -> CallTimes:
        start_ns = perf_counter_ns()
        ticket = self._device.submit(0, size)
        submitted_ns = perf_counter_ns()
        began_ns, ended_ns = self._device.wait(ticket)
        end_ns = perf_counter_ns()
        self._on_each()
        return CallTimes(end_ns - start_ns, submitted_ns - start_ns, ended_ns - began_ns)

    def whole_ns(self, size: int) -> int:
        return self.call(size).whole_ns

    def model_ns(self, size: int) -> int:
        return self.call(size).model_ns

    def costs(self, warmed: Sequence[int]) -> list[tuple[int, int]]:
        """The median time in the model, in nanoseconds, at a few of the warmed sizes.

        A run may see only one batch size, and advice needs the cost of others.
        """
        capacity = len(self._device.buffers[0].states) // self._device.signature.state.nbytes
        chosen = {warmed[(len(warmed) - 1) >> halvings] for halvings in (0, 1, 2, 4)} | {warmed[0]}
        sizes = sorted(chosen if len(chosen) > 1 else chosen | {1, capacity})
        times = sample(self.model_ns, sizes, _AFTER_RUN)
        return [(size, round(median(times[size]))) for size in sizes]

    def graphed_ns(self, size: int) -> int:
        """What the model would take in a CUDA graph, or 0 if that cannot be told."""
        assert isinstance(self._device, CudaDevice)
        launching_ns = self.call(size).submit_ns
        if launching_ns > _LONGEST_AFTER_RUN_NS:
            return 0
        times = [self._device.kernels_ns(size, launching_ns) for _ in range(_PAUSED_CALLS)]
        return min(filter(None, times), default=0)

    def median_ns(self, size: int) -> float:
        """A quick estimate of a whole call at a size that has not been warmed."""
        return median(sample(self.whole_ns, [size], _FORWARD_SEARCH)[size][1:])

    def timings(self, size: int) -> tuple[int, ...]:
        """A row of `tables.TIMINGS`: the model back to back, and as an agent serves it."""
        assert isinstance(self._device, CpuDevice | CudaDevice)
        call_ns = mean(sample(self.whole_ns, [size], _WARM_UP)[size][1:])
        calls = min(max(int(_FORWARD.budget_ns // call_ns), _FORWARD.fewest), _FORWARD.most)
        blocks = min(_BLOCKS, calls)
        each = calls // blocks
        # In alternating blocks, so that a change in the machine's speed touches both figures alike.
        back_to_back, served = [], []
        for _ in range(blocks):
            start_ns = perf_counter_ns()
            self._device.run_back_to_back(size, each)
            back_to_back.append((perf_counter_ns() - start_ns) / each)
            served += [self.call(size) for _ in range(each)]
        # Means, since a rate depends on them: a slow call now and then is part of the cost.
        whole, submitting = [call.whole_ns for call in served], [call.submit_ns for call in served]
        times = mean(back_to_back), mean(whole), mean(submitting), median(whole), max(whole)
        return size, len(served), *map(round, times)


def sample(time_ns: TimeNs, sizes: Sequence[int], effort: Effort) -> dict[int, list[int]]:
    """The sizes take turns, so that a change in the machine's speed touches them all alike."""
    times: dict[int, list[int]] = {size: [] for size in sizes}
    spent_ns = 0
    for rounds in range(1, effort.most + 1):
        for size in sizes:
            times[size].append(time_ns(size))
            spent_ns += times[size][-1]
        if rounds >= effort.fewest and spent_ns >= effort.budget_ns:
            break
    return times


def with_steps(
    costs_ns: list[tuple[int, int]], sizes: list[int], time_ns: TimeNs
) -> list[tuple[int, int]]:
    """Adds the sizes on both sides of any step between those timed. Only `sizes` may be run."""

    def cost_of_nth(n: int) -> float:
        size = sizes[n - 1]
        return median(sample(time_ns, [size], _AFTER_RUN_SEARCH)[size])

    found = dict(costs_ns)
    for (low, low_ns), (high, high_ns) in itertools.pairwise(costs_ns):
        if low in sizes and high in sizes and high_ns <= _LONGEST_AFTER_RUN_NS:
            ends = sizes.index(low) + 1, sizes.index(high) + 1
            if below := find_step(*ends, (low_ns, high_ns), cost_of_nth):
                found |= {sizes[n - 1]: round(cost_of_nth(n)) for n in (below, below + 1)}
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
