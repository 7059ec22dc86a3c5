"""CPU and GPU use over the window."""

from collections import defaultdict

import numpy as np

from bench.analysis.read.events import CPU_COUNTER, GPU_COUNTERS, Counter, Events, Process
from bench.analysis.result import CpuUse, GpuUse

NVML_LAG_NS = 1e9  # its utilisation and power are means over up to the last second


def _mean(events: Events, counter: Counter | None) -> float | None:
    if counter is None:
        return None
    at, values = counter
    held = np.diff(np.clip(at, *events.window))
    return float(held @ values[:-1] / held.sum()) if held.sum() > 0 else None


def cpu_use(events: Events) -> CpuUse | None:
    used = {each.name: _mean(events, each.counters.get(CPU_COUNTER)) for each in events.processes}
    by_host: dict[str, list[Process]] = defaultdict(list)
    for each in events.processes:
        if used[each.name] is not None:
            by_host[each.clock_host].append(each)
    hosts = []
    for own in by_host.values():
        ours = sum(used[each.name] or 0.0 for each in own)
        spun = sum(_mean(events, each.spinning) or 0.0 for each in own)
        idle, cores = _mean(events, own[0].idle_cores), own[0].cores
        # Under a quota, other programs count only once they leave fewer idle cores than it allows.
        others = None if idle is None else max(cores - idle - ours - spun, 0.0)
        hosts.append(
            CpuUse(host=own[0].host, cores=cores, used=ours, others=others, processes=used)
        )
    return max(hosts, key=lambda host: host.share, default=None)


def gpu_use(events: Events, process: Process) -> GpuUse | None:
    utilisation, memory, power = (title for title, _ in GPU_COUNTERS.values())
    means = (
        _lagging_mean(events, process, utilisation),
        _mean(events, process.counters.get(memory)),
        _lagging_mean(events, process, power),
    )
    return GpuUse(*means) if any(mean is not None for mean in means) else None


def _lagging_mean(events: Events, process: Process, counter: str) -> float | None:
    """The mean of the samples that describe the load alone, or None if there are none."""
    if counter not in process.counters:
        return None
    at, values = process.counters[counter]
    is_settled = events.inside(at) & (at >= events.requests.sent.min() + NVML_LAG_NS)
    return float(values[is_settled].mean()) if is_settled.any() else None
