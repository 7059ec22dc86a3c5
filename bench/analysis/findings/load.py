"""Findings about the load: an open loop, a device's headroom, and late emulated workers."""

import math

from bench.analysis.findings.evidence import Evidence, RunEvidence
from bench.analysis.result import Changes, Finding
from bench.analysis.units import duration, number, percent
from bench.plan.changes import as_flags

LOST_SHARE = 0.1  # of a worker's round of thinking and waiting
_SHORTEST_LATE_S = 0.001  # at p95; a real worker may take almost as long to wake
_SAME = 1.1  # times; a smaller difference is none
_MOSTLY_BUSY = 0.7  # of one core
_FULL = 0.9  # the mean batch, as a share of its limit
_CROWDED = 0.5  # of a host's cores, from which on processes often wait for one


def chance(count: float, evidence: Evidence) -> float:
    """Three standard deviations of a count of random arrivals, as a share of it."""
    if not (isinstance(evidence, RunEvidence) and evidence.point.rate):
        return 0
    return 3 / math.sqrt(max(count, 1)) if evidence.point.arrivals == "poisson" else 0


def is_overloaded(evidence: Evidence) -> bool:
    load, window_s = evidence.metrics.open_loop, evidence.metrics.window_s
    if not load:
        return False
    expected = load.offered_per_s * window_s
    margin = 0.05 + chance(expected, evidence) + 1 / max(expected, 1)
    # A mild overload hides in that margin, but its queue grows all the time.
    quarters = load.quarters_p50_s
    growth_s = quarters[-1] - quarters[0] if quarters == sorted(quarters) else 0
    is_growing = growth_s > max(0.02 * window_s, quarters[0] / 2, 0.02)
    if is_growing or _is_past_full_batches(evidence):
        return True
    return load.achieved_per_s < load.offered_per_s * (1 - margin)


def _is_past_full_batches(evidence: Evidence) -> bool:
    """Whether batches are full, and too slow for the load even without a pause between them."""
    metrics = evidence.metrics
    load, time, limit = metrics.open_loop, metrics.agent_time, metrics.resolved.max_batch
    if not (load and time and limit and (metrics.mean_batch or 0) >= _FULL * limit):
        return False
    most_per_s = load.achieved_per_s * limit / (metrics.mean_batch or limit)
    return most_per_s < load.offered_per_s * time.forward


def overloaded(evidence: RunEvidence, with_remedy: bool = True) -> Finding | None:
    load = evidence.metrics.open_loop
    if not (load and is_overloaded(evidence)):
        return None
    text = (
        f"Only {number(load.achieved_per_s)} of the {number(load.offered_per_s)} requests/s "
        f"offered were served, and {load.never_sent:,} were never sent. Latency grows for as "
        "long as the run lasts, so its percentiles describe no steady state."
    )
    if not with_remedy:
        return Finding("overloaded", text)
    otherwise = f"The load must stay below about {number(load.achieved_per_s * 0.9)} requests/s."
    if not evidence.point.served:
        return Finding("overloaded", f"{text} {otherwise}")
    return evidence.with_remedy("overloaded", text, otherwise)


def keeps_up(evidence: RunEvidence) -> Finding | None:
    load, time = evidence.metrics.open_loop, evidence.metrics.agent_time
    if not (load and time) or is_overloaded(evidence):
        return None
    text = (
        f"The server keeps up with the {number(load.offered_per_s)} requests/s offered, and the "
        f"model runs for {percent(time.forward)} of the time. {headroom(evidence)}"
    )
    return evidence.with_remedy("keeps_up", text.strip())


def headroom(evidence: RunEvidence) -> str:
    """A sentence on how much more the device could run. A busy device may be far from full."""
    if not (evidence.workloads and evidence.metrics.states_per_s):
        return ""
    if evidence.remedy and "cuda_graphs" in evidence.remedy.changes:  # then that is its headroom
        return ""
    curves = [workload.curve for workload in evidence.workloads]
    sizes = [min(each.sizes, key=each.state_cost_us) for each in curves]
    most = sum(1e6 / each.state_cost_us(size) for size, each in zip(sizes, curves))
    times = most / evidence.metrics.states_per_s
    if times < _SAME:
        return "The device has no headroom at any batch size that is known."
    time = evidence.metrics.agent_time
    if time and times * time.forward < _SAME:  # then the share of time that it runs says it all
        return ""
    largest = ", the largest of known cost," if sizes[0] == max(curves[0].sizes) else ""
    return (
        f"The device has headroom: on batches of {sizes[0]:,}{largest} it could run "
        f"{number(most)} states/s, {number(times)} times as many."
    )


def emulation_late(evidence: RunEvidence) -> Finding | None:
    metrics, emulation = evidence.metrics, evidence.metrics.emulation
    if not (emulation and emulation.late_s and metrics.think_s):
        return None
    late = emulation.late_s
    # With one game each, or with time to spare, a slow reply is the transport's doing.
    is_held_up = evidence.point.in_flight > 1 and _are_short_of_cpu(evidence)
    unread_s = emulation.unread_s if is_held_up else 0
    round_s = metrics.think_s.mean + metrics.mean_latency_s
    lost = (late.mean + unread_s) / round_s
    if lost < LOST_SHARE:
        return None
    unread = f", and replies lay unread for {duration(unread_s)}" if unread_s else ""
    text = (
        "The processes that emulate the workers could not keep time: requests left "
        f"{duration(late.mean)} late on average{unread}. That is {percent(lost)} of a worker's "
        "round, so the load was lighter than that of real workers, and these figures do not show "
        "the server's limit."
    )
    if changes := _more_processes(evidence):
        remedy = f"Try {as_flags(changes)}, which spreads the same workers over free cores."
        return Finding("emulation_late", f"{text} {remedy}", changes)
    remedy = "Emulate fewer workers, or use a machine with more cores."
    if evidence.point.served and evidence.point.transport != "shm" and metrics.resolved.is_one_host:
        remedy += " On one host, each process can emulate many more over --transport shm."
    return Finding("emulation_late", f"{text} {remedy}")


def emulation_uneven(evidence: RunEvidence) -> Finding | None:
    """Timers that are late now and then leave the rate right, but inflate the latency."""
    emulation, latency = evidence.metrics.emulation, evidence.metrics.observer_latency
    late = emulation.late_s if emulation else None
    if not (late and latency and late.p95 >= max(_SHORTEST_LATE_S, latency.p95 / 2)):
        return None
    return Finding(
        "emulation_uneven",
        f"The processes that emulate the workers were up to {duration(late.p95)} late (at p95), "
        f"which rivals the latency's p95 of {duration(latency.p95)}. The rate holds, but real "
        "workers may see a lower latency. A quiet machine with more cores would show that.",
    )


def _busiest(evidence: RunEvidence) -> float:
    """The most cores that any one observer used."""
    used = evidence.metrics.cpu.processes if evidence.metrics.cpu else {}
    return max(used.get(name) or 0 for name in evidence.point.observer_names)


def _are_short_of_cpu(evidence: RunEvidence) -> bool:
    cpu = evidence.metrics.cpu
    return cpu is not None and (cpu.share >= _CROWDED or _busiest(evidence) >= _MOSTLY_BUSY)


def _more_processes(evidence: RunEvidence) -> Changes:
    """Twice the observers with half the games each, if each fills a core and others are free."""
    point, cpu = evidence.point, evidence.metrics.cpu
    if not cpu or point.in_flight % 2:
        return {}
    free = cpu.cores - cpu.used - (cpu.others or 0)
    changes = evidence.more_observers() | {"in_flight": point.in_flight // 2}
    would_help = _busiest(evidence) >= _MOSTLY_BUSY and free >= point.observers * _MOSTLY_BUSY
    return changes if would_help and evidence.accepts(changes) else {}
