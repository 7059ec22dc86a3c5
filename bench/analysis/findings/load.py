"""Findings about an open loop, and how much more its device could serve."""

import math

from bench.analysis.findings.evidence import Evidence, RunEvidence
from bench.analysis.result import Finding
from bench.analysis.units import number, percent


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
    return is_growing or load.achieved_per_s < load.offered_per_s * (1 - margin)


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
    curves = [workload.curve for workload in evidence.workloads]
    sizes = [min(each.sizes, key=each.state_cost_us) for each in curves]
    most = sum(1e6 / each.state_cost_us(size) for size, each in zip(sizes, curves))
    times = most / evidence.metrics.states_per_s
    if times < 1.1:
        return "The device has no headroom at any batch size that is known."
    largest = ", the largest of known cost," if sizes[0] == max(curves[0].sizes) else ""
    return (
        f"The device has headroom: on batches of {sizes[0]:,}{largest} it could run "
        f"{number(most)} states/s, {number(times)} times as many."
    )
