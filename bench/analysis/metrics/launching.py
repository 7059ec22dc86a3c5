"""Tell a profile's start-up from its steady state, and measure what launching costs in that."""

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.gpu_time import ACTIVITIES, GpuTime, activities, is_launch
from bench.analysis.profile_result import Launching
from bench.analysis.read.events import Profiled, rows_by
from bench.store import tables

# A launch that takes this long, and this many times the usual one, is loading or compiling code.
_SLOW_LAUNCH_NS, _TIMES_USUAL = 1e6, 50
_MOST_SLOW_LAUNCHES = 2  # more than that belong to the steady state
_FEWEST_LAUNCHES = 10  # to know the usual pace
_SHARE_OF_START_UP = 0.1  # of the window; less makes no difference
_LONGEST_GAP_NS = 200e3  # of Python, between two operators of one forward
_INTERRUPTIONS = [ACTIVITIES.index(name) for name in ("allocating", "synchronising", "copying")]


def find_start_up(launches: Profiled, time: GpuTime, start: float, end: float) -> Intervals:
    """The time until launches reach their later pace, and a rare launch that is far too slow."""
    settled = _settled_at(np.sort(launches.end), start, end)
    lengths = launches.end - launches.start
    usual = np.quantile(lengths, 0.5, method="lower") if len(launches) else 0
    is_slow = (lengths >= max(_SLOW_LAUNCH_NS, _TIMES_USUAL * usual)) & (launches.end > settled)
    if is_slow.sum() > _MOST_SLOW_LAUNCHES:
        is_slow[:] = False
    slow = Intervals(launches.start[is_slow], launches.end[is_slow])
    # While kernels run, a launch is slow because the device's queue is full.
    slow = slow.without(Intervals.union(list(time.kernels.values())))
    return slow.joined(np.array([start]), np.array([settled])).within(start, end)


def _settled_at(launched: np.ndarray, start: float, end: float) -> float:
    """The launch of the first half that lags most behind the pace of the second half."""
    if len(launched) < _FEWEST_LAUNCHES:
        return start
    middle = len(launched) // 2
    gaps = np.diff(launched[middle - 1 :])
    lag = launched[:middle] - start - np.arange(middle) * gaps.mean()
    # A pause that comes again later, such as loading each batch, is no start-up.
    is_start_up = lag.max() > max(2 * gaps.max(), _SHARE_OF_START_UP * (end - start))
    return float(launched[lag.argmax()]) if is_start_up else start


def measure_launching(
    profiled: Profiled, time: GpuTime, steady: Intervals, forwards: dict[int, Intervals] | None
) -> Launching:
    """`forwards` are by device. A user's trace does not name its own, so they are inferred."""
    launches = profiled.take(is_launch(profiled))
    kernels = time.kernels
    if forwards is None:
        kernels = {0: Intervals.union(list(kernels.values()))}
        forwards = {0: _infer_forwards(profiled, launches, kernels[0])}
    forward_ns = kernel_ns = 0.0
    for device, running in kernels.items():
        forward = forwards[device].intersection(steady)
        forward_ns += forward.total
        kernel_ns += running.shared_with(forward)
    count = int(steady.meets(launches.start, np.maximum(launches.end, launches.start + 1)).sum())
    return Launching(forward_s=forward_ns / 1e9, kernel_s=kernel_ns / 1e9, launches=count)


def _infer_forwards(profiled: Profiled, launches: Profiled, kernels: Intervals) -> Intervals:
    """Kernels, launches, the operators around those, and the short gaps between all these."""
    parts = [kernels, Intervals(launches.start, launches.end)]
    operators = profiled.take(profiled.kind == tables.OPERATOR)
    operators_of = dict(rows_by(operators.thread))
    for thread, rows in rows_by(launches.thread):
        if thread in operators_of:
            own, times = operators.take(operators_of[thread]), np.sort(launches.start[rows])
            is_launching = np.searchsorted(times, own.end) > np.searchsorted(times, own.start)
            parts.append(Intervals(own.start[is_launching], own.end[is_launching]))
    working = Intervals.union(parts)
    waits = profiled.take(np.isin(activities(profiled), _INTERRUPTIONS))
    waiting = Intervals(waits.start, waits.end).without(kernels)
    gap_starts, gap_ends = working.ends[:-1], working.starts[1:]
    # After waiting for a result, the host has left the forward, however soon the next begins.
    is_inside = (gap_ends - gap_starts <= _LONGEST_GAP_NS) & ~waiting.meets(gap_starts, gap_ends)
    return working.joined(gap_starts[is_inside], gap_ends[is_inside]).without(waiting)
