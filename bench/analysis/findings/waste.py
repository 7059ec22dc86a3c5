"""Findings that name where a device's time, or a request's, is lost."""

import math

from bench.analysis.findings.evidence import Evidence, RecordingEvidence, RunEvidence
from bench.analysis.result import Finding
from bench.analysis.units import duration, number, percent

WAITING_SHARE = 0.3
BUSY, IDLE = 0.8, 0.5


def idle_in_span(evidence: RecordingEvidence) -> Finding | None:
    time = evidence.metrics.agent_time
    if not (evidence.idle_spans and time):
        return None
    named = " and ".join(
        f"`{span.name}` in {span.process} ({percent(span.share)} of the time)"
        for span in evidence.idle_spans
    )
    return Finding(
        "idle_in_span",
        f"No batch runs during {named}, while batches run for only {percent(time.forward)}. "
        "Overlap that work with serving: move it to a process or device of its own, or do it "
        "less often.",
    )


def launch_bound(evidence: RunEvidence) -> Finding | None:
    profile = evidence.profile
    if not (profile and profile.kernel_s and (profile.launch_s or 0) > profile.kernel_s):
        return None
    graphs = "" if evidence.point.cuda_graphs else "--cuda_graphs True, or "
    return Finding(
        "launch_bound",
        f"Under the profiler, launching kernels took {duration(profile.launch_s)} and running "
        f"them {duration(profile.kernel_s)}; one really ran for "
        f"{percent(profile.kernel_share)} of the time. Try {graphs}larger batches.",
    )


def agents_unbalanced(evidence: Evidence) -> Finding | None:
    busy = {
        agent.name: agent.agent_time.forward + (agent.agent_time.host or 0)
        for agent in evidence.metrics.per_agent or []
    }
    if not (busy and max(busy.values()) > BUSY and min(busy.values()) < IDLE):
        return None
    most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
    flag = " (--device)" if isinstance(evidence, RunEvidence) else ""
    return Finding(
        "agents_unbalanced",
        f"{most} is busy for {percent(busy[most])} of its time and {least} for "
        f"{percent(busy[least])}, so {most}'s observers queue while a device idles. Give the "
        f"agents equal devices{flag}, or {most} fewer observers.",
    )


def waiting_to_fill(evidence: RunEvidence) -> Finding | None:
    metrics, max_wait_ms = evidence.metrics, evidence.point.max_wait_ms
    reasons, time, means = metrics.close_reasons, metrics.agent_time, metrics.stages_s.means()
    if not (max_wait_ms and reasons and reasons.deadline and time and time.filling):
        return None
    timed_out, latency_s = reasons.deadline / metrics.batches, sum(means.values())
    # Only the wait for a deadline counts, and not the queue behind a busy device.
    open_share = time.filling / (1 - (time.no_requests or 0))
    wait_s = min(means["queue"] * open_share, max_wait_ms / 1e3)
    if wait_s * timed_out < WAITING_SHARE * latency_s:
        return None
    return Finding(
        "waiting_to_fill",
        f"{percent(timed_out)} of batches waited out --max_wait_ms {max_wait_ms:g}, at a mean "
        f"size of {number(metrics.mean_batch)}. That is about {duration(wait_s * timed_out)} of "
        f"the mean latency of {duration(latency_s)}. Try --max_wait_ms 0.",
    )


def batch_cannot_fill(evidence: RunEvidence) -> Finding | None:
    point = evidence.point
    if not (point.served and point.batch and point.max_batch) or point.max_batch <= point.supply():
        return None
    flag, now = "in_flight", point.in_flight
    if point.worker:
        flag, now = "states_per_request", point.states_per_request
    needed = math.ceil(point.max_batch / point.supply() * now)
    return Finding(
        "batch_cannot_fill",
        f"--max_batch is {point.max_batch}, but an agent's observers can have only "
        f"{point.supply()} states in flight, so no batch is larger than that. To fill it, try "
        f"--{flag} {needed}.",
    )
