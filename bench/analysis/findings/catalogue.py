"""The catalogue of findings. Each gives its evidence, what it costs and what to try."""

import math
from collections.abc import Callable

from bench.analysis.findings.bottleneck import SATURATED, Finding, cpu_share, find_limit
from bench.analysis.metrics.summary import OBSERVER_LATENCY, Result
from bench.analysis.units import duration, number, percent
from bench.plan.settings import Point

FEWEST_REQUESTS, FEWEST_BATCHES, SHORTEST_WINDOW_S = 200, 20, 0.2
UNSTABLE = 0.1
WAITING_SHARE = 0.3
BUSY, IDLE = 0.8, 0.5


def find(result: Result, point: Point | None) -> list[dict[str, str]]:
    """Most important first. `point` is None for a recording."""
    found = (check(result, point) for check in CATALOGUE)
    return [{"code": code, "text": text} for code, text in filter(None, found)]


def _chance(count: float, point: Point | None) -> float:
    """Three standard deviations of a count of random arrivals, as a share."""
    is_random = point and point.rate and point.arrivals == "poisson"
    return 3 / math.sqrt(max(count, 1)) if is_random else 0


def overloaded(result: Result, point: Point | None) -> Finding | None:
    load = result["open_loop"]
    if not load:
        return None
    expected = load["offered_per_s"] * result["window_s"]
    margin = 0.05 + _chance(expected, point) + 1 / max(expected, 1)
    # A mild overload hides in that margin, but its queue grows all the time.
    quarters = load["quarters_p50_s"]
    growth_s = quarters[-1] - quarters[0] if quarters == sorted(quarters) else 0
    is_growing = growth_s > max(0.02 * result["window_s"], quarters[0] / 2, 0.02)
    if load["achieved_per_s"] >= load["offered_per_s"] * (1 - margin) and not is_growing:
        return None
    return "overloaded", (
        f"Only {number(load['achieved_per_s'])} of the {number(load['offered_per_s'])} requests/s "
        f"offered were served, and {load['never_sent']:,} were never sent. Latency grows for as "
        f"long as the run lasts, so its percentiles describe no steady state. Try --rate "
        f"{load['achieved_per_s'] * 0.8:.3g}, or raise the limit named next."
    )


def limit(result: Result, point: Point | None) -> Finding | None:
    if result["open_loop"] and not overloaded(result, point):
        return None  # the offered rate is the limit
    return find_limit(result, point) if result["requests"] and result["mean_batch"] else None


def idle_in_span(result: Result, point: Point | None) -> Finding | None:
    spans = result.get("idle_spans")
    if not spans:
        return None
    named = " and ".join(
        f"`{span['name']}` in {span['process']} ({percent(span['share'])} of the time)"
        for span in spans
    )
    return "idle_in_span", (
        f"No batch runs during {named}, while batches run for only "
        f"{percent(result['agent_time']['forward'])}. Overlap that work with serving: move it to "
        "a process or device of its own, or do it less often."
    )


def launch_bound(result: Result, point: Point | None) -> Finding | None:
    profile = result.get("profile")
    if not (profile and profile["kernel_s"] and profile["launch_s"] > profile["kernel_s"]):
        return None
    graphs = "" if point and point.cuda_graphs else "--cuda_graphs True, or "
    return "launch_bound", (
        f"Under the profiler, launching kernels took {duration(profile['launch_s'])} and running "
        f"them {duration(profile['kernel_s'])}; one really ran for "
        f"{percent(profile['kernel_share'])} of the time. Try {graphs}larger batches."
    )


def agents_unbalanced(result: Result, point: Point | None) -> Finding | None:
    busy = {
        agent["name"]: agent["agent_time"]["forward"] + (agent["agent_time"]["host"] or 0)
        for agent in result["per_agent"] or []
    }
    if not (busy and max(busy.values()) > BUSY and min(busy.values()) < IDLE):
        return None
    most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
    return "agents_unbalanced", (
        f"{most} is busy for {percent(busy[most])} of its time and {least} for "
        f"{percent(busy[least])}, so {most}'s observers queue while a device idles. Give the "
        f"agents equal devices{' (--device)' if point else ''}, or {most} fewer observers."
    )


def waiting_to_fill(result: Result, point: Point | None) -> Finding | None:
    reasons = result["close_reasons"]
    if not (point and point.max_wait_ms and reasons and reasons["deadline"]):
        return None
    timed_out = reasons["deadline"] / result["batches"]
    latency_s = sum(stage["mean"] for stage in result["stages_s"].values() if stage)
    # Only the wait for a deadline counts, and not the queue behind a busy device.
    time = result["agent_time"]
    open_share = time["filling"] / (1 - time["no_requests"])
    wait_s = min(result["stages_s"]["queue"]["mean"] * open_share, point.max_wait_ms / 1e3)
    if wait_s * timed_out < WAITING_SHARE * latency_s:
        return None
    return "waiting_to_fill", (
        f"{percent(timed_out)} of batches waited out --max_wait_ms {point.max_wait_ms:g}, at a "
        f"mean size of {number(result['mean_batch'])}. That is about {duration(wait_s * timed_out)}"
        f" of the mean latency of {duration(latency_s)}. Try --max_wait_ms 0."
    )


def batch_cannot_fill(result: Result, point: Point | None) -> Finding | None:
    if not (point and point.served and point.batch and point.max_batch):
        return None
    if point.max_batch <= point.supply():
        return None
    flag, now = "in_flight", point.in_flight
    if point.worker:
        flag, now = "states_per_request", point.states_per_request
    needed = math.ceil(point.max_batch / point.supply() * now)
    return "batch_cannot_fill", (
        f"--max_batch is {point.max_batch}, but an agent's observers can have only "
        f"{point.supply()} states in flight, so no batch is larger than that. To fill it, try "
        f"--{flag} {needed}."
    )


def cpu_saturated(result: Result, point: Point | None) -> Finding | None:
    if cpu_share(result) < SATURATED:
        return None
    cpu = result["cpu"]
    return "cpu_saturated", (
        f"Our processes used {cpu['used']:.1f} of the {cpu['cores']:g} cores of {cpu['host']}. "
        "Waiting for a core counts into every stage, so each looks slower than it is. Measure on "
        "as many cores as you will use, or with fewer --observers."
    )


def short_run(result: Result, point: Point | None) -> Finding | None:
    requests, batches, window_s = result["requests"], result["batches"], result["window_s"]
    is_enough = requests >= FEWEST_REQUESTS and window_s >= SHORTEST_WINDOW_S
    if not requests or (is_enough and not 0 < batches < FEWEST_BATCHES):
        return None
    longer = (
        f"Try --duration_s {max(3, math.ceil(window_s * 10))}." if point else "Record for longer."
    )
    return "short_run", (
        f"The window holds only {requests:,} requests and {batches:,} batches in "
        f"{duration(window_s)}, so the rate is rough and the high percentiles rest on a few "
        f"samples. {longer}"
    )


def unstable(result: Result, point: Point | None) -> Finding | None:
    if not result["requests"] or short_run(result, point):
        return None
    rates, parts = result["quarters_per_s"], len(result["quarters_per_s"])
    spread = (max(rates) - min(rates)) * parts / sum(rates)
    # A batch's replies fall into one quarter together, and random arrivals vary by themselves.
    noise = parts / (result["batches"] or math.inf) + 2 * _chance(result["requests"] / parts, point)
    if spread <= UNSTABLE + noise:
        return None
    remedy = "Try a longer --warmup_s and --duration_s, --repeats 5, and a quiet machine."
    return "unstable", (
        f"The window's quarters ran at {number(min(rates))} to {number(max(rates))} requests/s, "
        f"{percent(spread)} apart, so a smaller difference between runs means nothing. "
        + (remedy if point else "Leave out the warm-up with --skip, or record for longer.")
    )


def clock_uncertain(result: Result, point: Point | None) -> Finding | None:
    clock, stages = result["clock"], result["stages_s"]
    if unprobed := [name for name, offset in clock["offsets_s"].items() if offset is None]:
        return "clock_uncertain", (
            f"The clocks of {', '.join(unprobed)} are uncorrected: they were never probed, and are "
            "placed by their wall clock. Times between hosts may be off by any amount. Start one "
            "process with `listen` and one on each other host with `connect`."
        )
    transits = {name: stages[name]["p50"] for name in ("to_agent", "to_observer") if stages[name]}
    bound_s = clock["worst_bound_s"]
    if not (bound_s and transits and bound_s >= min(transits.values()) / 2):
        return None
    name = min(transits, key=transits.__getitem__)
    return "clock_uncertain", (
        f"The clocks are known to within {duration(bound_s)}, which rivals `{name}` at "
        f"{duration(transits[name])}. Read to_agent and to_observer as a sum, which is exact, "
        f"as is the latency of {duration(result[OBSERVER_LATENCY]['p50'])}."
    )


CATALOGUE: tuple[Callable[[Result, Point | None], Finding | None], ...] = (
    *(overloaded, idle_in_span, limit, launch_bound, agents_unbalanced, waiting_to_fill),
    *(batch_cannot_fill, cpu_saturated, short_run, unstable, clock_uncertain),
)
