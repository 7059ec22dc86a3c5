"""From the events of one group, or of a recording, to its metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import TypeVar

import numpy as np
from msgspec import structs

from bench.analysis.metrics import agent_time, stalls
from bench.analysis.metrics.control import summarise_control
from bench.analysis.metrics.learner import summarise_learner
from bench.analysis.metrics.observer_time import summarise_observer_time
from bench.analysis.metrics.rate import shares_inside
from bench.analysis.metrics.stages import Transit, find_transit, stages
from bench.analysis.metrics.target import with_target
from bench.analysis.read.events import CPU_COUNTER, GPU_COUNTERS, Batches, Counter, Events, Process
from bench.analysis.result import (
    AgentMetrics,
    AgentTime,
    Clocks,
    CloseReasons,
    CpuUse,
    Emulation,
    GpuUse,
    IdleSplit,
    Metrics,
    OpenLoop,
    Resolved,
    Stages,
)
from bench.analysis.statistics import known, latencies, percentiles, summary
from bench.store.tables import CLOSE_REASONS

Shares = TypeVar("Shares", AgentTime, IdleSplit)
_QUARTERS = 4  # of the window, to see whether the rate held
NVML_LAG_NS = 1e9  # NVML averages utilisation and power over up to the last second


def summarise(events: Events) -> Metrics:
    requests, measured = events.requests, events.measured
    batches = events.batches.take(events.inside(events.batches.closed))
    window_s = (events.window[1] - events.window[0]) / 1e9
    answered = events.inside(requests.received)
    shares, transit = shares_inside(events), find_transit(events)
    count = float(shares.sum(dtype=float))
    stage_times, clocks = _stages_and_clocks(events, transit)
    agents = events.agents if events.served and window_s else []
    per_agent = [_agent(events, agent, transit, shares) for agent in agents]

    def per_s(count: float) -> float | None:
        return float(count / window_s) if measured.any() and window_s else None

    agent_s = (batches.ready - batches.first_read) / 1e9 * (1 if events.served else np.nan)
    observer_s = (requests.received - requests.due)[measured] / 1e9
    with np.errstate(divide="ignore"):
        agent_throughput, observer_throughput = batches.states / agent_s, 1 / observer_s
    quarters = np.histogram(requests.received[answered], _QUARTERS, events.window)[0]
    padding = float(1 - batches.states.sum() / max(batches.padded.sum(), 1))
    beside = [a.host_beside_forward for a in per_agent if a.host_beside_forward is not None]
    metrics = Metrics(
        agent_latency=latencies(agent_s),
        agent_throughput=percentiles(agent_throughput),
        observer_latency=latencies(observer_s),
        observer_throughput=percentiles(observer_throughput),
        requests=int(measured.sum()),
        window_s=window_s,
        requests_per_s=per_s(count),
        states_per_s=per_s(_states(events, shares)),
        quarters_per_s=[per_s(replies * _QUARTERS) for replies in quarters],
        batches=len(batches),
        mean_batch=float(batches.states.mean()) if len(batches) else None,
        close_reasons=_close_reasons(batches) if events.served else None,
        padding_share=padding if events.setup.pads_batches else None,
        think_s=summary(_think_times_s(events, per_s(count), observer_s)),
        open_loop=_open_loop(events, per_s(count) or 0.0),
        stages_s=stage_times,
        agent_time=_mean_of([agent.agent_time for agent in per_agent]),
        no_requests_while=_mean_of([agent.no_requests_while for agent in per_agent]),
        filling_while=_mean_of([agent.filling_while for agent in per_agent]),
        host_beside_forward=fmean(beside) if beside else None,
        per_agent=per_agent or None,
        first_calls=stalls.count_first_calls(events),
        stalls=stalls.summarise_stalls(events),
        emulation=_emulation(events),
        cpu=_cpu_use(events),
        resolved=_resolved(events),
        clock=clocks,
        cut_short=events.setup.cut_short,
        observer_time=summarise_observer_time(events),
        learner=summarise_learner(events),
        control=summarise_control(events, events.robots) if events.robots else None,
    )
    return with_target(metrics, events, events.target) if events.target else metrics


def _states(events: Events, shares: np.ndarray) -> float:
    return float(np.multiply(events.requests.states, shares, dtype=np.float32).sum(dtype=float))


def _close_reasons(batches: Batches) -> CloseReasons | None:
    counts = {name: int((batches.reason == i).sum()) for i, name in enumerate(CLOSE_REASONS)}
    counts["all_in"] += counts.pop("client_left")
    return CloseReasons(**counts) if any(counts.values()) else None


def _open_loop(events: Events, achieved_per_s: float) -> OpenLoop | None:
    if not events.setup.rate:
        return None
    requests, measured = events.requests, events.measured
    latency = (requests.received - requests.due)[measured][np.argsort(requests.sent[measured])]
    quarters = [part for part in np.array_split(latency / 1e9, _QUARTERS) if len(part)]
    return OpenLoop(
        offered_per_s=events.setup.rate,
        achieved_per_s=achieved_per_s,
        never_sent=events.setup.never_sent,
        quarters_p50_s=[float(np.median(part)) for part in quarters],
    )


def _emulation(events: Events) -> Emulation | None:
    timers = [process.timers for process in events.processes if process.timers]
    if not timers:
        return None
    late_ns = np.concatenate([(sent - due)[events.inside(sent)] for due, sent in timers])
    back_ns = known((events.requests.received - events.requests.replied)[events.measured])
    return Emulation(
        workers=events.setup.emulated_workers,
        late_s=summary(late_ns / 1e9),
        unread_s=float(back_ns.mean() - np.percentile(back_ns, 1)) / 1e9 if len(back_ns) else 0.0,
    )


def _stages_and_clocks(events: Events, transit: Transit) -> tuple[Stages, Clocks]:
    """The stages' times and the clocks' errors. A negative stage reveals such an error."""
    bounds = np.array([each.clock.bound_ns for each in events.processes])
    # A stage between two processes may be wrong by both their bounds.
    allowed = bounds[events.requests.observer] + max(bounds[list(events.agents)], default=0)
    negative, beyond = np.zeros((2, len(events.requests)), bool)
    times = {}
    for name, values in stages(events, transit):
        times[name] = summary(values[events.measured] / 1e9)
        negative |= values < 0
        beyond |= values < -allowed
    clock_of = {
        each.name: each.clock if each.clock.is_corrected else None for each in events.processes
    }
    clocks = Clocks(
        worst_bound_s=float(bounds.max() / 1e9),
        offsets_s={name: own.offset_ns / 1e9 if own else None for name, own in clock_of.items()},
        bounds_s={name: own.bound_ns / 1e9 if own else None for name, own in clock_of.items()},
        drifts_ppm={name: own.drift * 1e6 if own else None for name, own in clock_of.items()},
        out_of_order=int(negative[events.measured].sum()),
        out_of_order_beyond_bound=int(beyond[events.measured].sum()),
    )
    return Stages(**times), clocks


def _agent(events: Events, agent: int, transit: Transit, shares: np.ndarray) -> AgentMetrics:
    process, device, batches = events.processes[agent], events.agents[agent], events.batches
    states = batches.states[(batches.agent == agent) & events.inside(batches.closed)]
    done = _states(events, shares * (events.of_batch(batches.agent) == agent)) or states.sum()
    time = agent_time.cut_time(events, agent)
    no_requests_while = filling_while = None
    if np.isfinite(transit.arrived).any():
        no_requests_while, filling_while = agent_time.split_idle_time(events, agent, time, transit)
    return AgentMetrics(
        name=process.name,
        device=device.name,
        device_name=device.description,
        states_per_s=float(done / (events.window[1] - events.window[0]) * 1e9),
        mean_batch=float(states.mean()) if len(states) else None,
        agent_time=agent_time.shares(events, time),
        no_requests_while=no_requests_while,
        filling_while=filling_while,
        host_beside_forward=agent_time.work_during_forward(events, agent, time),
        gpu=_gpu_use(events, process),
    )


def _mean_of(agents: Sequence[Shares | None]) -> Shares | None:
    present = [each for each in agents if each]
    if not present:
        return None
    columns = zip(*map(structs.astuple, present))
    means: list = [None if None in column else sum(column) / len(column) for column in columns]
    return type(present[0])(*means)


def _resolved(events: Events) -> Resolved:
    setup, devices = events.setup, events.agents.values()
    return Resolved(
        transport=setup.transport,
        device=_distinct((device.name for device in devices), "+"),
        device_name=_distinct(device.description for device in devices),
        simulated=any(device.is_simulated for device in devices),
        state=_distinct(device.state for device in devices),
        reply=_distinct(device.reply for device in devices),
        hosts=sorted({each.host for each in events.processes}),
        max_batch=setup.max_batch,
        spare_ranks=setup.spare_ranks,
        master_addr=setup.master_address[0] if setup.master_address else None,
        master_port=setup.master_address[1] if setup.master_address else None,
        parameters=next((device.parameters for device in devices), None),
        largest_batch=next((each.largest_batch for each in devices if each.largest_batch), None),
        tf32=next((list(device.tf32) for device in devices if device.tf32 is not None), None),
    )


def _think_times_s(events: Events, rate: float | None, latency_s: np.ndarray) -> np.ndarray:
    requests, rows = events.requests, events.measured & events.thought_in_full
    if rate and not rows.any():  # emulated workers' thinking outlasted the run: Little's law
        return np.array([events.setup.emulated_workers / rate - latency_s.mean()]).clip(0)
    return (requests.sent - requests.think_start)[rows] / 1e9


def _distinct(texts: Iterable[str | None], joint: str = " + ") -> str | None:
    return joint.join(dict.fromkeys(text for text in texts if text)) or None


def _counter_mean(events: Events, counter: Counter | None) -> float | None:
    if counter is None:
        return None
    at, values = counter
    held = np.diff(np.clip(at, *events.window))
    return float(held @ values[:-1] / held.sum()) if held.sum() > 0 else None


def _cpu_use(events: Events) -> CpuUse | None:
    used = {
        each.name: _counter_mean(events, each.counters.get(CPU_COUNTER))
        for each in events.processes
    }
    by_host: dict[str, list[Process]] = defaultdict(list)
    for each in events.processes:
        if used[each.name] is not None:
            by_host[each.clock_host].append(each)
    hosts = []
    for own in by_host.values():
        ours = sum(used[each.name] or 0.0 for each in own)
        spun = sum(_counter_mean(events, each.spinning) or 0.0 for each in own)
        idle, cores = _counter_mean(events, own[0].idle_cores), own[0].cores
        # Under a quota, other programs count only once they leave fewer idle cores than it allows.
        others = None if idle is None else max(cores - idle - ours - spun, 0.0)
        hosts.append(
            CpuUse(host=own[0].host, cores=cores, used=ours, others=others, processes=used)
        )
    return max(hosts, key=lambda host: host.share, default=None)


def _gpu_use(events: Events, process: Process) -> GpuUse | None:
    utilisation, memory, power = (title for title, _ in GPU_COUNTERS.values())
    means = (
        _lagging_mean(events, process, utilisation),
        _counter_mean(events, process.counters.get(memory)),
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
