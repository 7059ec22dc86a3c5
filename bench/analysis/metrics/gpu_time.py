"""Cut a profile's time into that in which a kernel ran, and the rest by what the host did."""

import functools
import re

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.profile_result import HostActivity, ProfiledPart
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
    """A driver's launch inside its runtime's is the same launch."""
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
        """Its shares are means over the devices. Without kernels, idle time cannot be known."""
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
