"""CPU and GPU use over the window."""

from typing import Any

import numpy as np

from bench.analysis.read.events import Events, Process
from bench.analysis.read.group import CPU_COUNTER, GPU_COUNTERS


def _mean(events: Events, process: Process, counter: str) -> float | None:
    if counter not in process.counters:
        return None
    at, values = process.counters[counter]
    held = np.diff(np.clip(at, *events.window))
    return float(held @ values[:-1] / held.sum()) if held.sum() > 0 else None


def cpu_use(events: Events) -> dict[str, Any] | None:
    """In cores. `used` and `cores` are those of the fullest host."""
    used = {each.name: _mean(events, each, CPU_COUNTER) for each in events.processes}
    hosts: dict[str, dict[str, Any]] = {}
    for each in events.processes:
        if (own := used[each.name]) is not None:
            blank = {"host": each.meta["host"], "cores": each.meta["cores"], "used": 0}
            hosts.setdefault(each.meta["clock_host"], blank)["used"] += own
    if not hosts:
        return None
    return max(hosts.values(), key=lambda host: host["used"] / host["cores"]) | {"processes": used}


def gpu_use(events: Events, process: Process) -> dict[str, float | None] | None:
    keys = ("utilisation_percent", "memory_mib", "power_w")
    means = [_mean(events, process, title) for title, _ in GPU_COUNTERS.values()]
    return dict(zip(keys, means)) if any(mean is not None for mean in means) else None
