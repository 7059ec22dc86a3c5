"""CPU and GPU use over the window."""

from collections import defaultdict

import numpy as np

from bench.analysis.read.events import CPU_COUNTER, GPU_COUNTERS, Events, Process
from bench.analysis.result import CpuUse, GpuUse

NVML_LAG_NS = 1e9  # its utilisation and power are means over up to the last second


def _mean(events: Events, process: Process, counter: str) -> float | None:
    if counter not in process.counters:
        return None
    at, values = process.counters[counter]
    held = np.diff(np.clip(at, *events.window))
    return float(held @ values[:-1] / held.sum()) if held.sum() > 0 else None


def cpu_use(events: Events) -> CpuUse | None:
    used = {each.name: _mean(events, each, CPU_COUNTER) for each in events.processes}
    by_host: dict[str, list[Process]] = defaultdict(list)
    for each in events.processes:
        if used[each.name] is not None:
            by_host[each.clock_host].append(each)
    hosts = [
        CpuUse(
            host=own[0].host,
            cores=own[0].cores,
            used=sum(used[each.name] or 0.0 for each in own),
            processes=used,
        )
        for own in by_host.values()
    ]
    return max(hosts, key=lambda host: host.share, default=None)


def gpu_use(events: Events, process: Process) -> GpuUse | None:
    utilisation, memory, power = (title for title, _ in GPU_COUNTERS.values())
    means = (
        _lagging_mean(events, process, utilisation),
        _mean(events, process, memory),
        _lagging_mean(events, process, power),
    )
    return GpuUse(*means) if any(mean is not None for mean in means) else None


def _lagging_mean(events: Events, process: Process, counter: str) -> float | None:
    """Leaves out the samples that still describe the time before the load. None if that is all."""
    if counter not in process.counters:
        return None
    at, values = process.counters[counter]
    is_settled = events.inside(at) & (at >= events.requests.sent.min() + NVML_LAG_NS)
    return float(values[is_settled].mean()) if is_settled.any() else None
