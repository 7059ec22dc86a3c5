"""Findings about robots: why they starve, and whether we or the server are the cause."""

import math
from collections.abc import Iterator

from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.findings.fleet_forecast import FleetForecast
from bench.analysis.result import Changes, ControlMetrics, Finding
from bench.analysis.units import duration, number, percent
from bench.plan.changes import apply, as_flags
from bench.plan.robot import useful_refills
from bench.plan.settings import Point

_FEW_STARVED = 0.01  # of any robot's ticks
_FEWEST_CHUNKS = 3  # of a window
_SPARE = 0.9  # a fleet that is proposed is this much of the largest that should keep moving


def timers_late(evidence: RunEvidence) -> Finding | None:
    control = evidence.metrics.control
    if not (control and control.late_s):
        return None
    late = (
        f"Our own processes held requests and replies up by {duration(control.late_s.mean)} on "
        f"average, and {duration(control.late_s.p95)} at p95"
    )
    remedy = "A quiet machine with more cores would keep time, or fewer robots for each observer."
    if control.starved_share and control.starved_by_us >= 0.5:
        return Finding(
            "emulation_late",
            f"The robots' timers ran late. {late}, which explains "
            f"{percent(control.starved_by_us)} of the starved ticks, so those are no fault of the "
            f"server. {remedy}",
        )
    if control.late_s.p95 * (evidence.point.control_hz or 1) < 1:
        return None
    return Finding(
        "emulation_uneven", f"{late}, which is over a tick and counts as latency. {remedy}"
    )


def robots_verdict(evidence: RunEvidence) -> Finding | None:
    control, latency, point = (
        evidence.metrics.control,
        evidence.metrics.observer_latency,
        evidence.point,
    )
    if not (control and latency and point.control_hz):
        return None
    if control.backlog_growth_s and not control.starved_share:
        text = (
            "No robot has starved, but the backlog grows: the latency rose by "
            f"{duration(control.backlog_growth_s)} through the window. {_demand(evidence)}"
        )
        remedy, changes = _for_more_supply(evidence)
        return Finding("overloaded", f"{text} {remedy}", changes)
    allowed = duration(point.reply_within_s)
    if not control.starved_share:
        return Finding(
            "keeps_up",
            f"No robot starved. A reply must come within {allowed}, and the slowest took "
            f"{duration(latency.max)}.",
        )
    opening = (
        f"{percent(control.starved_share)} of the ticks had no action, and "
        f"{percent(control.worst_starved_share)} of the worst robot's."
    )
    times = f"{duration(latency.p95)} at p95 and {duration(latency.max)} at most"
    forecast = fleet_forecast(evidence)
    is_waiting = point.max_wait_ms == "auto" or point.max_wait_ms * point.control_hz >= 1e3
    if is_waiting and forecast and forecast.keeps(apply(point, {"max_wait_ms": 0})):
        text = f"Batches wait to fill, so a reply takes {times}, where {allowed} is allowed."
        return Finding("starved", f"{opening} {text} Try --max_wait_ms 0.", {"max_wait_ms": 0})
    if refill := _refill_that_helps(evidence, control):
        text = (
            f"The request is sent too late: a reply takes {times}, but with --refill "
            f"{point.refill} it must come within {allowed}. Try --refill {refill}."
        )
        return Finding("starved", f"{opening} {text}", {"refill": refill})
    if control.worst_starved_share <= _FEW_STARVED and not control.backlog_growth_s:
        text = f"That is little: a reply takes {times}, where {allowed} is allowed."
        return Finding("starved", f"{opening} {text} A few robots fewer would leave more room.")
    text = f"The {'target' if point.target else 'device'} cannot supply the fleet in time."
    remedy, changes = _for_more_supply(evidence)
    return Finding("starved", f"{opening} {text} {_demand(evidence)} {remedy}", changes)


def few_chunks(evidence: RunEvidence) -> Finding | None:
    point, window_s = evidence.point, evidence.metrics.window_s
    if window_s >= _FEWEST_CHUNKS * point.cycle_s:
        return None
    return Finding(
        "short_run",
        f"The window of {duration(window_s)} holds under {_FEWEST_CHUNKS} requests of each robot, "
        "so the starved share is rough. Leave the run's length to its default.",
    )


def fleet_forecast(evidence: RunEvidence) -> FleetForecast | None:
    if not (evidence.point.served and evidence.workloads):
        return None
    return FleetForecast(evidence.workloads[0], evidence.forecaster.overheads(0, evidence.point))


def _demand(evidence: RunEvidence) -> str:
    point, latency = evidence.point, evidence.metrics.observer_latency
    assert latency and point.control_hz
    return (
        f"{point.robots:,} robot(s) need {number(point.demand_per_s)} replies a second, "
        f"each within {duration(point.reply_within_s)}; they got "
        f"{number(evidence.metrics.requests_per_s)}, in {duration(latency.p95)} at p95 and "
        f"{duration(latency.max)} at most."
    )


def _refill_that_helps(evidence: RunEvidence, control: ControlMetrics) -> int | None:
    """Past half a chunk, a reply that is slow enough to need it leaves too few actions."""
    point, latency, forecast = (
        evidence.point,
        evidence.metrics.observer_latency,
        fleet_forecast(evidence),
    )
    assert latency and point.control_hz
    most = point.chunk // 2
    # A tick is to spare, where there is room for one.
    slowest = math.ceil((latency.max or 0) * point.control_hz)
    if math.ceil(latency.p99 * point.control_hz) - 1 > most and not forecast:
        return None
    refills = range(max(min(slowest, most), point.refill + 1), most + 1)
    if forecast:
        some = [*refills[:: len(refills) // 8 + 1], *refills[-1:]]
        return next((n for n in some if forecast.keeps(apply(point, {"refill": n}))), None)
    # From outside, a server is full if its latency is mostly queueing, or grows.
    is_full = control.backlog_growth_s or latency.p50 > 2 * _fastest_s(evidence)
    return None if is_full else next(iter(refills), None)


def _for_more_supply(evidence: RunEvidence) -> tuple[str, Changes]:
    """The remedy's sentences, and its settings."""
    forecast, point = fleet_forecast(evidence), evidence.point
    others = "A longer chunk, a cheaper model or another device would also help."
    if forecast is None:
        changes = _fewer_from_outside(evidence)
        if not changes:
            return "Only a longer chunk or a faster server would help.", {}
        fewer = f"Try {as_flags(changes)}; `tune --starved 0.01` finds the most robots."
        return f"{fewer} A longer chunk or a faster server would also help.", changes
    for changes in _same_fleet(evidence, forecast):
        if evidence.accepts(changes) and forecast.keeps(apply(point, changes)):
            return f"Try {as_flags(changes)}.{_on_refill(point, changes)}", changes
    graphs: Changes = {"cuda_graphs": True}
    if evidence.can_foresee_graphs and evidence.accepts(graphs) and not forecast.keeps(point):
        overheads = evidence.forecaster.overheads(0, point)
        if FleetForecast(evidence.workloads[0].with_graphs(), overheads).keeps(point):
            return f"The GPU waits for the host to launch kernels. Try {as_flags(graphs)}.", graphs
    # With the best batches, and with no older actions than now.
    refills = [point.refill, *(n for n in useful_refills(point.chunk) if n > point.refill)]
    ways: list[Changes] = [
        {"batch": True, "max_batch": size, "max_wait_ms": 0.0, "refill": refill}
        for size in _best_sizes(evidence, forecast)
        for refill in refills
    ]
    if best := forecast.best_of([point, *(apply(point, each) for each in ways)], 0):
        count = min(max(math.floor(best.in_flight * _SPARE), 1), point.in_flight - 1)
        wanted = {name: getattr(best, name) for name in ways[0]} | {"in_flight": count}
        changes = {name: value for name, value in wanted.items() if value != getattr(point, name)}
        if evidence.accepts(changes):
            text = f"Try fewer robots, with {as_flags(changes)}"
            return f"{text}; `tune --starved 0.01` finds the most. {others}", changes
    for times in (2, 3, 4, 8, 16, 32, 64):
        changes = {"chunk": point.chunk * times, "refill": point.chunk * times // 2}
        if evidence.accepts(changes) and forecast.keeps(apply(point, changes)):
            longer = f"If your policy can give longer chunks, try {as_flags(changes)}."
            return f"{longer} Otherwise it needs fewer robots or a faster device.", changes
    return "Only fewer robots, a cheaper model or a faster device would help.", {}


def _best_sizes(evidence: RunEvidence, forecast: FleetForecast) -> list[int]:
    """The three batch sizes at which the device serves the most, of those that are quick enough."""
    point = evidence.point
    batched = {
        size: apply(point, {"batch": True, "max_batch": size})
        for size in forecast.batch_limits(point)
        if size <= point.supply()
    }
    longest_s = apply(point, {"refill": point.chunk // 2}).reply_within_s
    quick = [size for size, each in batched.items() if forecast.batch_s(each) <= longest_s]
    quick.sort(key=lambda size: -forecast.supply_per_s(batched[size]))
    return quick[:3] or [point.states_per_request]


def _on_refill(point: Point, changes: Changes) -> str:
    is_lower = int(changes.get("refill", point.refill)) < point.refill
    return " A smaller refill asks less often, which relieves the device." * is_lower


def _same_fleet(evidence: RunEvidence, forecast: FleetForecast) -> Iterator[Changes]:
    """Changes that keep the robots and their chunk, the simplest first."""
    point = evidence.point
    batched: Changes = {} if point.batch else {"batch": True}
    sizes = _best_sizes(evidence, forecast)
    for refill in dict.fromkeys([point.refill, *useful_refills(point.chunk)]):
        for wait in dict.fromkeys([point.max_wait_ms, 0.0]):
            for size in [point.max_batch, *sizes]:
                wanted = batched | {"max_batch": size, "max_wait_ms": wait, "refill": refill}
                if changes := {
                    k: v for k, v in wanted.items() if v is not None and v != getattr(point, k)
                }:
                    yield changes


def _fewer_from_outside(evidence: RunEvidence) -> Changes:
    """As many as the rate that was served can supply, unless even the fastest reply is too slow."""
    point = evidence.point
    if _fastest_s(evidence) * (point.control_hz or 1) > point.chunk // 2 + 1:
        return {}
    supplied = (evidence.metrics.requests_per_s or 0) / point.demand_per_s * point.in_flight
    changes: Changes = {"in_flight": max(math.floor(min(supplied, point.in_flight) * 0.7), 1)}
    if not evidence.accepts(changes):
        changes = evidence.with_observers(max(point.observers // 2, 1))
    return changes if evidence.accepts(changes) else {}


def _fastest_s(evidence: RunEvidence) -> float:
    control = evidence.metrics.control
    return control.fastest_reply_s if control else 0
