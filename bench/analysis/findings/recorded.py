"""Findings about a user's program: the spans that keep its model from serving, and its servers.

A `bench.Server`'s clients come, go and idle as they like, so no forecast would hold. A remedy rests
on the stamps alone, and promises no figure.
"""

from collections.abc import Sequence

import numpy as np

from bench.analysis.findings.evidence import RecordingEvidence
from bench.analysis.findings.waste import WAITING_SHARE, smaller_states, stalls
from bench.analysis.metrics.agent_time import cut_time
from bench.analysis.read.events import Batches, Events
from bench.analysis.result import Finding, Metrics, SpanShare
from bench.analysis.units import duration, number, percent
from bench.store.chunks import RecordedSettings
from bench.store.server_recording import UPDATE_SPAN
from bench.store.tables import CLOSE_REASONS

_NOTABLE = 0.1  # of the window
_MOST_NAMED, _MANY_STEPS = 3, 20
_BOTTLENECKS = {"device_bound", "transport_bound", "observer_bound"}
_ABOUT_CLIENTS = {"transport_bound", "observer_bound"}
_MOST_UNRECORDED = 0.1  # of the served requests; with more, what clients were doing is unknown
_MARGIN = 2
_LONE_REQUESTS = 1.05  # batches with fewer on average have nothing to split


def idle_in_span(evidence: RecordingEvidence) -> Finding | None:
    time = evidence.metrics.agent_time
    if not (time and sum(span.share for span in evidence.idle_spans) >= _NOTABLE):
        return None
    busy = "the device is busy" if evidence.device_spans else "batches run"
    return Finding(
        "idle_in_span",
        f"No batch runs during {_named(evidence.idle_spans)}, while {busy} for "
        f"{percent(time.forward)}. {_remedy_for_idling(evidence)}",
    )


def _remedy_for_idling(evidence: RecordingEvidence) -> str:
    span = evidence.idle_spans[0]
    agents = {evidence.events.processes[index].name for index in evidence.servers.settings}
    if span.name == UPDATE_SPAN and span.process in agents:
        return "Serving pauses while new weights are copied in, so call update less often."
    if span.count >= max((evidence.metrics.batches or 0) / 2, _MANY_STEPS):
        return (
            f"`{span.name}` and the model take turns at every step. Make that work cheaper or "
            "spread it over more cores, or let two groups alternate, so that one works while the "
            "other is in the model."
        )
    return (
        "Overlap that work with serving: move it to a process or device of its own, or do it less "
        "often."
    )


def device_shared(evidence: RecordingEvidence) -> Finding | None:
    time, spans = evidence.metrics.agent_time, evidence.device_spans
    share = sum(span.share for span in spans)
    if not (time and share >= _NOTABLE):
        return None
    return Finding(
        "device_shared",
        f"The model's device is busy for {percent(time.forward)} of the time: with "
        f"{_named(spans[:_MOST_NAMED])}, and with batches for "
        f"{percent(max(time.forward - share, 0))}. That work takes the device from serving, so "
        "make it cheaper, do it less often, or run it beside the batches on a device of its own.",
    )


def _named(spans: Sequence[SpanShare]) -> str:
    return " and ".join(
        f"`{span.name}` in {span.process} ({percent(span.share)} of the time)" for span in spans
    )


def with_server_findings(found: list[Finding], evidence: RecordingEvidence) -> list[Finding]:
    """`found` is what any recording of these metrics would get."""
    events, servers, metrics = evidence.events, evidence.servers, evidence.metrics
    waits = [_waiting_to_fill(events, *each) for each in servers.settings.items()]
    knows_clients = servers.without_client <= _MOST_UNRECORDED * len(events.requests)
    # The agent also idles while a batch waits for a client that is not asking.
    if not knows_clients or (any(waits) and not _mostly_thinks(metrics)):
        found = [each for each in found if each.code not in _ABOUT_CLIENTS]
    has_bottleneck = any(each.code in _BOTTLENECKS for each in found)
    own = [None if has_bottleneck else _agent_bound(evidence), stalls(evidence)]
    return [each for each in (*waits, *found, *own) if each]


def _mostly_thinks(metrics: Metrics) -> bool:
    think, latency = metrics.think_s, metrics.observer_latency
    return bool(think and latency and think.p50 > latency.p50)


def _waiting_to_fill(events: Events, agent: int, settings: RecordedSettings) -> Finding | None:
    batches, requests = events.batches, events.requests
    is_own = (batches.agent == agent) & events.inside(batches.closed)
    is_timed_out = is_own & (batches.reason == CLOSE_REASONS.index("deadline"))
    if settings.max_wait_ms == "auto" or not (settings.max_wait_ms and is_timed_out.any()):
        return None
    rows = np.flatnonzero(events.measured & (events.of_batch(is_own) == 1))
    batch, read = requests.batch[rows], requests.read[rows]
    latency_ns, whose = (requests.received - requests.sent)[rows], "the mean latency"
    if not len(rows):  # no client's file is here
        batch, read = np.flatnonzero(is_own), batches.first_read[is_own]
        latency_ns, whose = batches.ready[batch] - read, "the mean agent latency"
    # Only the wait for a deadline counts, and not the queue behind a busy device.
    waits_ns = cut_time(events, agent).filling.covered(read, batches.closed[batch])
    wait_ns = float((waits_ns * is_timed_out[batch]).mean())
    timed_out = batches.take(is_timed_out)
    is_better_without = _is_better_without_waiting(timed_out, wait_ns)
    # Where requests keep arriving until the deadline, the wait may be worth what it costs.
    is_in_vain = np.median(timed_out.closed - timed_out.last_read) >= settings.max_wait_ms * 1e6 / 2
    if wait_ns < WAITING_SHARE * latency_ns.mean() or not (is_better_without or is_in_vain):
        return None
    remedy = 'try max_wait_ms="auto", which waits only for those that are due back'
    where = f" of {events.processes[agent].name}" if len(events.agents) > 1 else ""
    return Finding(
        "waiting_to_fill",
        f"{percent(is_timed_out.sum() / is_own.sum())} of batches{where} waited out "
        f"max_wait_ms={settings.max_wait_ms:g}, at a mean size of "
        f"{number(batches.states[is_own].mean())}. That is about {duration(wait_ns / 1e9)} of "
        f"{whose} of {duration(latency_ns.mean() / 1e9)}. A fixed wait is for every "
        f"client that has lately asked, so {remedy}.",
        {"max_wait_ms": "auto"},
    )


def _is_better_without_waiting(timed_out: Batches, wait_ns: float) -> bool:
    """With no wait, clients may split into groups, so that a request queues behind one batch."""
    batch_ns = (timed_out.done - timed_out.closed).mean()
    return bool(wait_ns >= _MARGIN * batch_ns or timed_out.requests.mean() < _LONE_REQUESTS)


def _agent_bound(evidence: RecordingEvidence) -> Finding | None:
    events, metrics = evidence.events, evidence.metrics
    time = metrics.agent_time
    if not (time and time.host and events.source == "server"):
        return None
    updates = [events.processes[agent].other_work for agent in events.agents]
    updating_s = sum(each.within(*events.window).total for each in updates if each) / 1e9
    busy_s = time.host * metrics.window_s * len(updates) - updating_s
    share = busy_s / metrics.window_s / len(updates)
    if share <= max(time.forward, time.host - share, 1 - time.forward - time.host):
        return None
    served = events.batches.requests[events.inside(events.batches.closed)].sum()
    remedy = smaller_states(metrics, busy_s / served) or (
        "Sending several states in each request would spread that cost: raise states_per_request, "
        "and call infer.many."
    )
    return Finding(
        "agent_bound",
        "The agent's own work limits the rate: reading, copying and replying take "
        f"{percent(share)} of its time, {duration(busy_s / served)} a request, and the device "
        f"idles meanwhile. {remedy}",
    )
