"""Cut a profile's time into start-up and steady state, and by what the GPU and its host did."""

import functools
import re

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.profile_result import HostActivity, Launching, ProfiledPart
from bench.analysis.read.events import Profiled, rows_by
from bench.store import tables

# Runtimes and drivers name their calls alike, after `cuda`, `cu`, `hip`, or Intel's `ur` and `ze`.
_CALLS = {
    "launching": re.compile(r"^(?!.*HostFunc).*Launch"),
    "allocating": re.compile("Malloc|Alloc|Free|Host(Unr|R)egister|Mem(Create|Map|Unmap|Release)"),
    "synchronising": re.compile("Synchronize|QueueFinish|(ur|pi)Events?Wait"),
    "copying": re.compile(
        "Memcpy|Memset|Memory(Copy|Fill)|USMFill|MemBuffer(Read|Write|Copy|Fill)"
    ),
}
# If threads do different things at once, the first of these counts.
ACTIVITIES = HostActivity.__struct_fields__
_LONG_WAIT_NS = 5e6  # far more than such a call costs by itself
# A launch that takes this long, and this many times the usual one, is loading or compiling code.
_SLOW_LAUNCH_NS, _TIMES_USUAL = 1e6, 50
_MOST_SLOW_LAUNCHES = 2  # more than that belong to the steady state
_FEWEST_LAUNCHES = 10  # to know the usual pace
_SHARE_OF_START_UP = 0.1  # of the window; less makes no difference
_LONGEST_GAP_NS = 200e3  # of Python, between two operators of one forward
_INTERRUPTIONS = [ACTIVITIES.index(name) for name in ("allocating", "synchronising", "copying")]


@functools.lru_cache(maxsize=4096)
def _activity_of(call: str) -> int:
    name = next((name for name, words in _CALLS.items() if words.search(call)), "other_api")
    return ACTIVITIES.index(name)


def activities(profiled: Profiled) -> np.ndarray:
    """For each event, its index into `ACTIVITIES`; -1 if it is no work of the host."""
    found = np.where(profiled.kind == tables.OPERATOR, ACTIVITIES.index("operator"), -1)
    is_call = profiled.kind == tables.API
    found[is_call] = [_activity_of(name) for name in profiled.name[is_call].tolist()]
    return found


def is_launch(profiled: Profiled) -> np.ndarray:
    """Which events launch a kernel. A driver call inside a runtime call counts only once."""
    found = activities(profiled) == ACTIVITIES.index("launching")
    launches = np.flatnonzero(found)
    for _, of_thread in rows_by(profiled.thread[launches]):
        rows = launches[of_thread]
        rows = rows[np.lexsort((-profiled.end[rows], profiled.start[rows]))]
        found[rows[1:]] = profiled.end[rows[1:]] > np.maximum.accumulate(profiled.end[rows])[:-1]
    return found


def unexplained_waits(profiled: Profiled) -> Intervals:
    """Long stretches in which the host waits for a device that runs neither kernels nor copies."""
    waiting = [ACTIVITIES.index(name) for name in ("synchronising", "copying")]
    waits = profiled.take(np.isin(activities(profiled), waiting))
    work = profiled.take(np.isin(profiled.kind, (tables.KERNEL, tables.COPY)))
    rest = Intervals(waits.start, waits.end).without(Intervals(work.start, work.end))
    is_long = rest.ends - rest.starts >= _LONG_WAIT_NS
    return Intervals(rest.starts[is_long], rest.ends[is_long])


class GpuTime:
    """With `host_by_device`, each device has a host of its own: the events with its number."""

    def __init__(self, profiled: Profiled, host_by_device: bool) -> None:
        kernels, doing = profiled.take(profiled.kind == tables.KERNEL), activities(profiled)
        self.kernels = {
            device: Intervals(kernels.start[rows], kernels.end[rows])
            for device, rows in rows_by(kernels.device)
        }
        # For each device: when a kernel ran, then that or a launch, then either or an allocation...
        self._so_far: list[list[Intervals]] = []
        for device, running in self.kernels.items():
            so_far = [running]
            for activity in range(len(ACTIVITIES) - 1):
                rows = doing == activity
                if host_by_device:
                    rows &= profiled.device == device
                so_far.append(so_far[-1].joined(profiled.start[rows], profiled.end[rows]))
            self._so_far.append(so_far)

    def part(self, name: str, count: int, when: Intervals) -> ProfiledPart:
        """Split the time in `when`, as a mean over the devices. Idle time needs kernels to show."""
        kernel_share = idle_while = None
        if self.kernels and when.total:
            covered = [[each.shared_with(when) for each in own] for own in self._so_far]
            shares = np.diff(np.mean(covered, axis=0) / when.total, prepend=0, append=1).clip(0, 1)
            kernel_share, idle_while = float(shares[0]), HostActivity(*shares[1:].tolist())
        return ProfiledPart(
            name=name,
            count=count,
            total_s=when.total / 1e9,
            kernel_share=kernel_share,
            idle_while=idle_while,
        )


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
