"""The finding that says what limits a point's rate, and what to try."""

from bench.analysis.findings.evidence import Evidence, RunEvidence, cores_are_full
from bench.analysis.result import Finding, Metrics
from bench.analysis.units import duration, number, percent
from bench.plan.settings import Point


def find_bottleneck(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if isinstance(evidence, RunEvidence) and not evidence.point.served:
        return _without_server(metrics, evidence.point)
    time = metrics.agent_time
    if not (time and metrics.stages_s.to_observer):
        return None
    splits = [split for split in (metrics.no_requests_while, metrics.filling_while) if split]
    thinking = sum(split.thinking for split in splits)
    transit = sum(split.request_in_transit + split.reply_in_transit for split in splits)
    if _thinking_fills_the_cores(metrics):
        # What looks like transit is then a wait for a core.
        thinking, transit = thinking + transit, 0
    shares = {
        _device_bound: time.forward,
        _transport_bound: transit,
        _observer_bound: thinking,
        _agent_bound: time.host or 0,
    }
    largest = max(shares, key=lambda explain: shares[explain])
    is_other_work = largest is _agent_bound or 1 - sum(shares.values()) > shares[largest]
    if is_other_work and not isinstance(evidence, RunEvidence):
        return None  # `idle_in_span` names what a user's server does besides serving
    return largest(evidence, shares[largest])


def _thinking_fills_the_cores(metrics: Metrics) -> bool:
    if not (metrics.cpu and metrics.think_s and metrics.requests_per_s):
        return False
    thinking_cores = metrics.think_s.mean * metrics.requests_per_s
    return cores_are_full(metrics) and thinking_cores >= metrics.cpu.cores / 2


def _device_bound(evidence: Evidence, share: float) -> Finding:
    remedy = "Make the batches larger, or the model cheaper."
    if isinstance(evidence, RunEvidence):
        remedy = _for_a_busy_device(evidence.point, evidence.metrics.resolved.on_cuda)
    return Finding(
        "device_bound",
        f"The model limits the rate: it runs for {percent(share)} of the agent's time, on batches "
        f"of {number(evidence.metrics.mean_batch)}. Removing all else would give at most "
        f"{1 / share:.2f} times the rate at this batch size. {remedy}",
    )


def _for_a_busy_device(point: Point, on_cuda: bool) -> str:
    if not point.batch:
        return "Try --batch True."
    if point.max_batch and point.max_batch * (2 if point.overlap else 1) < point.supply():
        larger = "a higher --max_batch"
    elif point.worker:
        larger = "infer.many with a higher --states_per_request"
    else:
        larger = f"--in_flight {point.in_flight * 4}"
    faster = "--cuda_graphs True or --precision fp16" if on_cuda else "a faster device"
    return (
        f"Try larger batches ({larger}) if `forward` shows that they are cheaper a state, "
        f"{faster}, or --agents {point.agents + 1} with a device each."
    )


def _agent_bound(evidence: Evidence, share: float) -> Finding:
    metrics = evidence.metrics
    assert isinstance(evidence, RunEvidence) and metrics.requests_per_s
    point = evidence.point
    each_s = share * point.agents / metrics.requests_per_s
    remedy = f"fewer, larger requests (--states_per_request {point.states_per_request * 16})"
    if not point.batch:
        remedy = "--batch True"
    elif metrics.resolved.transport != "shm":
        remedy += ", or --transport shm on one host"
    return Finding(
        "agent_bound",
        "The agent's own work limits the rate: reading, copying and replying take "
        f"{percent(share)} of its time, {duration(each_s)} a request, and the device idles "
        f"meanwhile. Try {remedy}.",
    )


def _transport_bound(evidence: Evidence, share: float) -> Finding:
    stages = evidence.metrics.stages_s
    assert stages.to_agent and stages.to_observer
    remedy = "Send several states in a request, or keep several requests in flight."
    if isinstance(evidence, RunEvidence):
        point = evidence.point
        remedy = "Try "
        if point.transport.startswith("rpc"):
            remedy += "--transport shm on one host or tcp across several, and "
        remedy += f"fewer, larger requests (--states_per_request {point.states_per_request * 16})."
    return Finding(
        "transport_bound",
        f"The transport limits the rate: for {percent(share)} of its time the agent waits for "
        f"requests and replies in transit ({duration(stages.to_agent.p50)} there and "
        f"{duration(stages.to_observer.p50)} back, at p50), and the device idles. {remedy}",
    )


def _observer_bound(evidence: Evidence, share: float) -> Finding:
    metrics = evidence.metrics
    assert metrics.agent_time and metrics.think_s
    if not isinstance(evidence, RunEvidence):
        remedy = "Add workers while there are free cores, or make their own work cheaper."
    elif cores_are_full(metrics):
        remedy = "The cores are full, so only more cores or cheaper thinking will help."
    else:
        remedy = f"Try --observers {evidence.point.observers * 2}, while there are free cores."
    forward = metrics.agent_time.forward
    return Finding(
        "observer_bound",
        f"The observers limit the rate: for {percent(share)} of its time the agent waits while "
        f"they think ({duration(metrics.think_s.mean)} a request), so a faster device would gain "
        f"at most {percent(forward / (1 - forward))}. {remedy}",
    )


def _without_server(metrics: Metrics, point: Point) -> Finding:
    assert metrics.mean_batch and metrics.requests_per_s and metrics.states_per_s
    assert metrics.stages_s.forward and metrics.think_s
    requests_a_batch = metrics.mean_batch * metrics.requests_per_s / metrics.states_per_s
    model_s, think_s = metrics.stages_s.forward.mean / requests_a_batch, metrics.think_s.mean
    both = f"a request costs {duration(model_s)} in the model and {duration(think_s)} of thinking"
    if think_s > model_s:
        return Finding(
            "observer_bound",
            f"Thinking limits the rate: {both}, so no server could gain more than "
            f"{percent(model_s / think_s)}. Add cores and observers, or make the thinking cheaper.",
        )
    more = "infer.many" if point.worker else f"--in_flight {point.in_flight * 16}"
    return Finding(
        "device_bound",
        f"The model limits the rate: {both}. Try batching inside each observer ({more}); "
        "`advise` measures that against a server.",
    )
