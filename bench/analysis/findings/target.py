"""Findings about someone else's server. None of them proposes a setting of our agent."""

import math
from collections import defaultdict
from dataclasses import replace

from msgspec import structs

from bench.analysis.findings.evidence import RunEvidence, cores_are_full
from bench.analysis.findings.load import is_overloaded
from bench.analysis.metrics.learner import ALWAYS_BUSY
from bench.analysis.metrics.target import MOST_FAILED
from bench.analysis.result import Changes, Finding, Metrics, PointResult
from bench.analysis.units import duration, number, percent
from bench.plan.changes import as_flags
from bench.plan.settings import Point

# These are of a whole sweep of the load, and stand at its heaviest point.
OF_A_SWEEP = ("one_at_a_time", "levels_off", "still_rising")
_LOAD = ("world_size", "observers", "in_flight", "rate")
_OUR_OWN_LIMITS = ("generator_bound", "observer_bound", "emulation_late")
_NEARLY_ALL = 0.95
_BUSY_SENDING = 0.7  # of an observer's core
_NEAR_THE_PEAK, _HEAVIER = 0.9, 1.5  # the rate is level, if so much more load hardly raises it
_KINDS = {
    "error": "an error",
    "status": "a bad status",
    "shape": "a wrong shape",
    "malformed": "a malformed reply",
    "timeout": "a timeout",
    "closed": "a closed connection",
}


def failed_requests(evidence: RunEvidence) -> Finding | None:
    metrics, target = evidence.metrics, evidence.metrics.target
    if not (target and target.first_error):
        return None
    kinds = ", ".join(f"{count:,} with {_KINDS[kind]}" for kind, count in target.failures.items())
    text = "Requests failed, but only outside the measured ones."
    if metrics.errors:
        text = f"{metrics.errors:,} request(s) failed ({kinds}), and count in no rate or latency."
    return Finding("failed_requests", f'{text} The first: "{target.first_error}"')


def invalid(number_of_point: int, metrics: Metrics) -> list[str]:
    """The warning for a point whose figures describe no working server."""
    if not (metrics.invalid and metrics.target):
        return []
    share = percent(metrics.target.failed_share)
    cause = f"{share} of its requests failed, where {MOST_FAILED:.0%} may"
    if metrics.target.failed_share <= MOST_FAILED:
        lost = percent(metrics.target.failed_time_share)
        cause = f"requests that failed took {lost} of the load's time"
    if metrics.target.has_stopped:
        cause = "the target stopped answering, and the load ended early"
    return [f"Point {number_of_point} is invalid: {cause}."]


def our_own_limit(evidence: RunEvidence) -> Finding | None:
    """The observers may have no time to send more, for their own work or for ours."""
    metrics, point = evidence.metrics, evidence.point
    cpu, time = metrics.cpu, metrics.observer_time
    thinks = point.needs_processes
    thinking = time.thinking if time and thinks and not point.rate else 0
    is_limit = thinking > 0.5
    if metrics.think_s and thinks and not point.rate:
        # An observer with several games thinks while it awaits replies, which `time` leaves out.
        for_answered = metrics.think_s.mean * (metrics.requests_per_s or 0) / point.observers
        # It is the limit only if it never rests, and the target answers all that it sends.
        least = max(ALWAYS_BUSY, _NEARLY_ALL * thinking)
        thinking = max(thinking, for_answered)
        is_limit = for_answered >= least if point.in_flight > 1 else thinking > 0.5
    more = evidence.more_observers()
    if is_limit:
        text = (
            f"The observers' own work limits the rate: they think for {percent(min(thinking, 1))} "
            "of their time, so this load does not show what the target can serve."
        )
        return _with_more_observers("observer_bound", text, more, evidence)
    busiest = max(cpu.processes.get(name) or 0 for name in point.observer_names) if cpu else 0
    if busiest - thinking < _BUSY_SENDING or (point.rate and thinks):
        return None
    text = (
        f"Our load generator is the limit: an observer was busy for {percent(min(busiest, 1))} of "
        "its time, so the target may be faster than these figures say."
    )
    if point.is_emulated or point.rate:  # the same load, over more processes
        more |= {"in_flight": -(-point.in_flight // 2)} if point.in_flight > 1 else {}
    return _with_more_observers("generator_bound", text, more, evidence)


def _with_more_observers(code: str, text: str, more: Changes, evidence: RunEvidence) -> Finding:
    cpu, point = evidence.metrics.cpu, evidence.point
    needed = (cpu.used if point.think == "spin" else 0) if cpu else 0
    has_room = not cpu or cpu.cores - cpu.used - (cpu.others or 0) >= needed / 2
    if has_room and evidence.may_propose(more):
        return Finding(code, f"{text} Try {as_flags(more)}.", more)
    return Finding(code, text if has_room else f"{text} Send the load from more cores.")


def target_keeps_up(evidence: RunEvidence) -> Finding | None:
    load = evidence.metrics.open_loop
    if not load or is_overloaded(evidence):
        return None
    return Finding(
        "keeps_up", f"The target keeps up with the {number(load.offered_per_s)} requests/s offered."
    )


def server_time(evidence: RunEvidence) -> Finding | None:
    own, latency_s = evidence.metrics.server_s, evidence.metrics.mean_latency_s
    if not own or own.mean > latency_s:
        return None
    rest_s = latency_s - own.mean
    return Finding(
        "server_time",
        f"By the target's own count, an answer takes {duration(own.mean)}. The other "
        f"{duration(rest_s)} of the mean latency, {percent(rest_s / latency_s)}, is queueing and "
        "transit.",
    )


def with_findings_across(results: list[PointResult]) -> list[PointResult]:
    """The results, with a finding for each set of a target's points that differ only in load."""
    sweeps: dict[tuple[Point, bool], list[PointResult]] = defaultdict(list)
    for result in results:
        if result.target and not result.control:
            rest = replace(result.settings, **{name: getattr(Point, name) for name in _LOAD})
            sweeps[rest, bool(result.settings.rate)].append(result)
    added = {}
    for sweep in sweeps.values():
        valid = sorted((each for each in sweep if not each.invalid), key=_in_flight)
        if valid and (finding := _capacity(valid, sweep)):
            added[valid[-1].point] = finding
    return [
        structs.replace(each, findings=[added[each.point], *each.findings])
        if each.point in added
        else each
        for each in results
    ]


def _in_flight(result: PointResult) -> float:
    """The mean number of requests that were under way, by Little's law."""
    backlog = result.stages_s.backlog
    mean = result.requests_per_s * (result.mean_latency_s - (backlog.mean if backlog else 0))
    return min(mean, result.settings.observers * result.settings.in_flight)


def _capacity(sweep: list[PointResult], with_invalid: list[PointResult]) -> Finding | None:
    """`sweep` has the valid points, with the lightest load first."""
    if len({tuple(each.values_of(_LOAD).values()) for each in with_invalid}) == 1:
        return Finding(
            "sweep_the_load",
            "One load cannot show how many requests the target serves at once, or where its rate "
            f"levels off. For that, sweep it: {_loads_to_sweep(sweep[0])}.",
        )
    fair = [each for each in sweep if not each.finding(*_OUR_OWN_LIMITS)]
    if not fair:
        return None
    peak = max(each.requests_per_s for each in fair)
    knee = next(each for each in fair if each.requests_per_s >= _NEAR_THE_PEAK * peak)
    heaviest = fair[-1]
    is_pressed = heaviest.finding("overloaded") or not heaviest.open_loop
    is_level = heaviest.open_loop or _in_flight(heaviest) >= _HEAVIER * _in_flight(knee)
    failing = [each for each in with_invalid if each.settings.load > sweep[-1].settings.load]
    if failing and not (is_pressed and is_level):
        lightest = min(failing, key=lambda each: each.settings.load)
        return Finding(
            "levels_off",
            f"The target served {number(peak)} requests/s, with up to "
            f"{_count(_in_flight(heaviest))} in flight. From the load of point "
            f"{lightest.point} on, it fails too many requests.",
        )
    if not (is_pressed and is_level):
        remedy = (
            "Add heavier loads." if heaviest is sweep[-1] else "Beyond it, our side was the limit."
        )
        return Finding(
            "still_rising",
            f"The target's rate has not levelled off: it served {number(peak)} requests/s, with up "
            f"to {_count(_in_flight(heaviest))} in flight. {remedy}",
        )
    level = f"levels off at {number(peak)} requests/s"
    if not knee.open_loop:
        level += f", from {_count(_in_flight(knee))} in flight on. More only add latency"
    if heaviest.requests_per_s < _NEAR_THE_PEAK**2 * peak:
        level += f", and at the heaviest load it falls to {number(heaviest.requests_per_s)}"
    at_once, is_only_a_bound = _at_once(fair, peak)
    if at_once < _HEAVIER:
        remedy = "If it can batch requests, switch that on."
        if heaviest.target and heaviest.target.is_on_loopback and cores_are_full(heaviest):
            remedy = (
                "But the cores of its host are full, which looks the same even if it batches. To "
                "tell which it is, send the load from another host."
            )
        return Finding(
            "one_at_a_time",
            f"The target seems to serve one request at a time: its rate {level}. {remedy}",
        )
    if is_only_a_bound:
        return Finding(
            "levels_off",
            f"The target's rate {level}. It serves at most about {_count(at_once)} requests at "
            "once; to see how many, add a load with only one in flight.",
        )
    return Finding(
        "levels_off",
        f"The target seems to serve about {_count(at_once)} requests at once, by batching or in "
        f"parallel: its rate {level}. Requests in transit count as served here, so over a slow "
        "link the true number is lower, and may be 1.",
    )


def _at_once(sweep: list[PointResult], peak: float) -> tuple[float, bool]:
    """The peak rate times what a request takes without queueing, and whether that is only a bound.

    The server's own time leaves transit out, but counts only where it explains the peak.
    """
    own = peak * min(each.server_s.mean if each.server_s else math.inf for each in sweep)
    outside = peak * min(each.mean_latency_s for each in sweep)
    if 1 / _HEAVIER <= own < min(outside, _HEAVIER):
        return own, False
    return outside, _in_flight(sweep[0]) > _HEAVIER


def _count(requests: float) -> str:
    return f"{max(round(requests), 1):,}"


def _loads_to_sweep(result: PointResult) -> str:
    point = result.settings
    if point.rate:
        rates = (result.requests_per_s * times for times in (0.1, 0.5, 1, 2, 4))
        return "--rate " + ",".join(f"{float(f'{rate:.2g}'):.10g}" for rate in rates)
    if point.needs_processes:
        return "--observers 1,2,4,8,16"
    most = 32 if not point.is_emulated else max(4 * point.observers * point.in_flight, 32)
    sizes = dict.fromkeys([1, *(most >> halvings for halvings in range(4, -1, -1))])
    return f"--observers 1 --in_flight {','.join(map(str, sizes))}"
