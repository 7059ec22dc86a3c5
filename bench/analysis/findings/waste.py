"""Findings that name where a device's time, or a request's, is lost."""

import math
import re
from collections import defaultdict

import numpy as np

from bench.analysis.findings.evidence import LOAD_WORTH, Evidence, Remedy, RunEvidence
from bench.analysis.result import Changes, Finding, Metrics, Stalls
from bench.analysis.units import duration, number, percent
from bench.plan import limits
from bench.plan.changes import as_flags

WAITING_SHARE = 0.3
BUSY, IDLE = 0.8, 0.5
STALLED = 0.05  # of the time
_COPIED_PER_S = 3e9  # bytes; a message is copied several times, each at about 10 GB/s
_FIELD = re.compile(r"\b((?:u?int|float|complex)\d+|bool)\[([\d, ]*)\](?:, |$)")  # float32[3, 4]


def agents_unbalanced(evidence: Evidence) -> Finding | None:
    busy = {
        agent.name: agent.agent_time.forward + (agent.agent_time.host or 0)
        for agent in evidence.metrics.per_agent or []
    }
    if not (busy and max(busy.values()) > BUSY and min(busy.values()) < IDLE):
        return None
    most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
    return Finding(
        "agents_unbalanced",
        f"{most} is busy for {percent(busy[most])} of its time and {least} for "
        f"{percent(busy[least])}, so {most}'s observers queue while a device idles. Give the "
        f"agents equal devices, or {most} fewer observers.",
    )


def waiting_to_fill(evidence: RunEvidence) -> Finding | None:
    metrics, max_wait_ms = evidence.metrics, evidence.point.fixed_wait_ms
    reasons, time, means = metrics.close_reasons, metrics.agent_time, metrics.stages_s.means()
    if not (max_wait_ms and reasons and reasons.deadline and time and time.filling):
        return None
    timed_out, latency_s = reasons.deadline / (metrics.batches or 1), sum(means.values())
    # Only the wait for a deadline counts, and not the queue behind a busy device.
    open_share = time.filling / (1 - (time.no_requests or 0))
    wait_s = min(means["queue"] * open_share, max_wait_ms / 1e3)
    if wait_s * timed_out < WAITING_SHARE * latency_s:
        return None
    text = (
        f"{percent(timed_out)} of batches waited out --max_wait_ms {max_wait_ms:g}, at a mean "
        f"size of {number(metrics.mean_batch)}. That is about {duration(wait_s * timed_out)} of "
        f"the mean latency of {duration(latency_s)}."
    )
    # Where the point's remedy leaves the wait as it is, the wait is worth what it costs.
    is_to_blame = evidence.remedy and evidence.remedy.changes.keys() & {"max_wait_ms", "max_batch"}
    return evidence.with_remedy("waiting_to_fill", text) if is_to_blame else None


def batch_cannot_fill(evidence: RunEvidence) -> Finding | None:
    point, remedy = evidence.point, evidence.remedy
    if not (point.served and point.batch and point.max_batch) or point.max_batch <= point.supply():
        return None
    text = (
        f"--max_batch is {point.max_batch}, but an agent's observers can have only "
        f"{point.supply()} states in flight, so no batch is larger than that."
    )
    fill: Changes = {"in_flight": math.ceil(point.max_batch / point.supply() * point.in_flight)}
    gain = evidence.weigh(fill) if evidence.may_propose(fill) else None
    is_contradicted = remedy and "max_batch" in remedy.changes
    if remedy and "in_flight" in remedy.changes:
        return evidence.with_remedy("batch_cannot_fill", text)
    if gain and gain.rate >= LOAD_WORTH and not is_contradicted:
        return Finding("batch_cannot_fill", f"{text} {Remedy(fill, gain).sentence()}", fill)
    return Finding("batch_cannot_fill", text)


def too_many_threads(evidence: RunEvidence) -> Finding | None:
    point, metrics = evidence.point, evidence.metrics
    if not (metrics.cpu and point.threads > 1 and "cpu" in (metrics.resolved.device or "")):
        return None
    runners = math.ceil(len(point.model_runners) / len(metrics.resolved.hosts))
    if runners * point.threads <= metrics.cpu.cores:
        return None
    fewer: Changes = {"threads": max(int(metrics.cpu.cores // runners), 1)}
    return Finding(
        "too_many_threads",
        f"{runners} process(es) run the model with {point.threads} threads each, on "
        f"{metrics.cpu.cores:g} cores. A thread that waits for a core holds up its whole batch, "
        f"which takes {duration(metrics.stages_s.means()['forward'])}. Try {as_flags(fewer)}. "
        "The gain depends on the model and its threading library, and may be large or none.",
        fewer,
    )


def stalls(evidence: Evidence) -> Finding | None:
    """All observers' stalls in one stage count together, since any may be the one to pause."""
    metrics = evidence.metrics
    observers = evidence.point.observer_names if isinstance(evidence, RunEvidence) else []
    kinds: dict[tuple[str, str], list[Stalls]] = defaultdict(list)
    for each in metrics.stalls:
        is_observer = each.process in observers
        kinds["an observer" if is_observer else each.process, each.stage].append(each)
    worst = None
    for (who, stage), own in kinds.items():
        processes = len(observers) if who == "an observer" else 1
        share = sum(each.share for each in own) / processes
        if share >= STALLED and (worst is None or share > worst[0]):
            worst = share, own[0].process if len(own) == 1 else who, stage, own
    if worst is None:
        return None
    share, who, stage, own = worst
    count, total_s = sum(s.count for s in own), sum(s.count * s.mean_s for s in own)
    whose = "the observers' time" if own[0].process in observers else "its time"
    return Finding(
        "stalls",
        f"{who} stalls in `{stage}`: {count:,} time(s), once in "
        f"{duration(metrics.window_s / count)}, for {duration(total_s / count)} on average and "
        f"{duration(max(each.longest_s for each in own))} at most. That is {percent(share)} of "
        f"{whose}, and the trace marks each. No setting removes them: look for garbage collection, "
        "logging, saving or resets there, or for a busy machine.",
    )


def first_calls(evidence: RunEvidence) -> Finding | None:
    calls, window_s = evidence.metrics.first_calls, evidence.metrics.window_s
    if not calls or calls.time_s < STALLED * window_s or not evidence.workloads:
        return None
    # A first call that costs what any other does is no cause of anything.
    usual_s = (
        max(each.curve.cost_us(evidence.point.batch_limit()) for each in evidence.workloads) / 1e6
    )
    if calls.time_s < 2 * calls.count * usual_s:
        return None
    text = (
        f"{calls.count:,} batch size(s) ran for the first time inside the window, since not all "
        f"could be warmed in {limits.WARMING_S} s. Those first calls took "
        f"{duration(calls.time_s)}, {percent(min(calls.time_s / window_s, 1))} of it."
    )
    warmed: Changes = {"max_batch": calls.warmed_up_to}
    if evidence.point.served and evidence.accepts(warmed):
        return Finding(
            "first_calls", f"{text} Try {as_flags(warmed)}, up to which all are warm.", warmed
        )
    return Finding("first_calls", f"{text} A longer warm-up would leave them out.")


def smaller_states(metrics: Metrics, request_s: float) -> str:
    """The remedy if copying explains a cost of `request_s` for each request, and else nothing."""
    if not (metrics.states_per_s and metrics.requests_per_s):
        return ""
    states_each = metrics.states_per_s / metrics.requests_per_s
    there, back = (
        states_each * _bytes_of(each) for each in (metrics.resolved.state, metrics.resolved.reply)
    )
    if (there + back) / _COPIED_PER_S < request_s:
        return ""
    message, payload = ("request", "states") if there >= back else ("reply", "outputs")
    return (
        f"Each {message} carries {number(max(there, back) / 1e3)} kB, and copying that is the "
        f"cost, so make the model's {payload} smaller."
    )


def _bytes_of(layout: str | None) -> int:
    return sum(
        np.dtype(dtype).itemsize * math.prod(map(int, re.findall(r"\d+", shape)))
        for dtype, shape in _FIELD.findall(layout or "")
    )
