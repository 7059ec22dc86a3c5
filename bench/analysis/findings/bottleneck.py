"""The finding that says what limits a point's rate, and what to try."""

from bench.analysis.metrics.summary import Result
from bench.analysis.units import duration, number, percent
from bench.plan.settings import Point

SATURATED = 0.85
Finding = tuple[str, str]


def cpu_share(result: Result) -> float:
    cpu = result["cpu"]
    return float(cpu["used"] / cpu["cores"]) if cpu else 0.0


def waiting(result: Result, *states: str) -> float:
    """The share of the agent's time in which it waited while requests were in those states."""
    splits = [result[key] or {} for key in ("no_requests_while", "filling_while")]
    return float(sum(split.get(state, 0) for split in splits for state in states))


def find_limit(result: Result, point: Point | None) -> Finding | None:
    """`point` is None for a recording, whose remedies are changes to code rather than flags."""
    if point and not point.served:
        return _local_limit(result, point)
    time = result["agent_time"]
    if not (time and result["stages_s"]["to_observer"]):
        return None
    thinking = waiting(result, "thinking")
    transit = waiting(result, "request_in_transit", "reply_in_transit")
    if cpu_share(result) >= SATURATED and _thinking_cores(result) >= result["cpu"]["cores"] / 2:
        # Thinking fills the cores, so what looks like transit is a wait for a core.
        thinking, transit = thinking + transit, 0
    shares = {_device: time["forward"], _transport: transit, _observers: thinking}
    shares[_agent] = time["host"] or 0
    largest = max(shares, key=lambda explain: shares[explain])
    unexplained = 1 - sum(shares.values())
    if not point and (largest is _agent or unexplained > shares[largest]):
        return None  # the spans' own finding names a user's other work
    return largest(result, point, percent(shares[largest]))


def _thinking_cores(result: Result) -> float:
    think = result["think_s"]
    return float(think["mean"] * result["requests_per_s"]) if think else 0.0


def _device(result: Result, point: Point | None, share: str) -> Finding:
    device = result["resolved"]["device"]
    if not point:
        remedy = "Make the batches larger, or the model cheaper."
    elif not point.batch:
        remedy = "Try --batch True."
    else:
        can_grow = point.batch_limit() < point.supply()
        larger = "a higher --max_batch" if can_grow else f"--in_flight {point.in_flight * 4}"
        if point.worker and not can_grow:
            larger = "infer.many with a higher --states_per_request"
        faster = "--cuda_graphs True or --precision fp16" if "cuda" in device else "a faster device"
        remedy = (
            f"Try larger batches ({larger}) if `forward` shows that they are cheaper a state, "
            f"{faster}, or --agents {point.agents + 1} with a device each."
        )
    return "device_bound", (
        f"The model limits the rate: it runs for {share} of the agent's time, on batches of "
        f"{number(result['mean_batch'])}. Removing all else would give at most "
        f"{1 / result['agent_time']['forward']:.2f} times the rate at this batch size. {remedy}"
    )


def _agent(result: Result, point: Point | None, share: str) -> Finding:
    assert point is not None
    each_s = result["agent_time"]["host"] * point.agents / result["requests_per_s"]
    remedy = f"fewer, larger requests (--states_per_request {point.states_per_request * 16})"
    if not point.batch:
        remedy = "--batch True"
    elif result["resolved"]["transport"] != "shm":
        remedy += ", or --transport shm on one host"
    return "agent_bound", (
        f"The agent's own work limits the rate: reading, copying and replying take {share} of its "
        f"time, {duration(each_s)} a request, and the device idles meanwhile. Try {remedy}."
    )


def _transport(result: Result, point: Point | None, share: str) -> Finding:
    stages = result["stages_s"]
    there, back = (duration(stages[name]["p50"]) for name in ("to_agent", "to_observer"))
    remedy = "Send several states in a request, or keep several requests in flight."
    if point:
        is_rpc = result["resolved"]["transport"].startswith("rpc")
        direct = "--transport shm on one host or tcp across several, and " * is_rpc
        more = point.states_per_request * 16
        remedy = f"Try {direct}fewer, larger requests (--states_per_request {more})."
    return "transport_bound", (
        f"The transport limits the rate: for {share} of its time the agent waits for requests and "
        f"replies in transit ({there} there and {back} back, at p50), and the device idles. "
        + remedy
    )


def _observers(result: Result, point: Point | None, share: str) -> Finding:
    if not point:
        remedy = "Add workers while there are free cores, or make their own work cheaper."
    elif cpu_share(result) >= SATURATED:
        remedy = "The cores are full, so only more cores or cheaper thinking will help."
    else:
        remedy = f"Try --observers {point.observers * 2}, while there are free cores."
    forward = result["agent_time"]["forward"]
    return "observer_bound", (
        f"The observers limit the rate: for {share} of its time the agent waits while they think "
        f"({duration(result['think_s']['mean'])} a request), so a faster device would gain at most "
        f"{percent(forward / (1 - forward))}. {remedy}"
    )


def _local_limit(result: Result, point: Point) -> Finding:
    batch = result["mean_batch"] * result["requests_per_s"] / result["states_per_s"]
    model_s, think_s = result["stages_s"]["forward"]["mean"] / batch, result["think_s"]["mean"]
    both = f"a request costs {duration(model_s)} in the model and {duration(think_s)} of thinking"
    if think_s > model_s:
        return "observer_bound", (
            f"Thinking limits the rate: {both}, so no server could gain more than "
            f"{percent(model_s / think_s)}. Add cores and observers, or make the thinking cheaper."
        )
    more = "infer.many" if point.worker else f"--in_flight {point.in_flight * 16}"
    return "device_bound", (
        f"The model limits the rate: {both}. Try batching inside each observer ({more}); "
        "`advise` measures that against a server."
    )
