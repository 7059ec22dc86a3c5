"""Findings that say how far the figures can be trusted."""

import math

from bench.analysis.findings.evidence import (
    Evidence,
    RunEvidence,
    cores_are_full,
)
from bench.analysis.findings.load import chance
from bench.analysis.result import Changes, Finding
from bench.analysis.units import duration, number, percent
from bench.plan.changes import as_flags

FEWEST_REQUESTS, FEWEST_BATCHES, SHORTEST_WINDOW_S = 200, 20, 0.2
UNSTABLE, DISAGREE, BUSY_MACHINE = 0.1, 1.2, 0.2
_NOTABLE_SHARE = 0.05  # of the cores; if we use less, we are not why they are full


def cpu_saturated(evidence: RunEvidence) -> Finding | None:
    cpu = evidence.metrics.cpu
    if not (cpu and cores_are_full(evidence.metrics)):
        return None
    if cpu.used < _NOTABLE_SHARE * cpu.cores:
        return None  # other programs fill them, which `machine_busy` says
    if (target := evidence.metrics.target) and target.is_on_loopback:
        return Finding(
            "cpu_saturated",
            f"The {cpu.cores:g} cores of host {cpu.host} are full, and sending the load took "
            f"{cpu.used:.1f} cores from the target. For what it can do alone, send the load "
            "from another host.",
        )
    others = f", and other programs {cpu.others:.1f}," if (cpu.others or 0) >= 0.05 else ""
    return Finding(
        "cpu_saturated",
        f"Our processes used {cpu.used:.1f}{others} of the {cpu.cores:g} cores of {cpu.host}. "
        "Waiting for a core counts into every stage, so each looks slower than it is. Measure on "
        "as many cores as you will use.",
    )


def machine_busy(evidence: RunEvidence) -> Finding | None:
    cpu = evidence.metrics.cpu
    # The kernel counts idle time in hundredths of a second, too coarse for a shorter window.
    if not (cpu and cpu.others and evidence.metrics.window_s >= SHORTEST_WINDOW_S):
        return None
    target = evidence.metrics.target
    if cpu.others < BUSY_MACHINE * cpu.cores or (target and target.is_on_loopback):
        return None  # such a target is itself another program
    return Finding(
        "machine_busy",
        f"Programs outside this run used {cpu.others:.1f} of the {cpu.cores:g} cores of "
        f"{cpu.host}, so the figures may be lower, and less steady, than on a quiet machine.",
    )


def repeats_disagree(evidence: RunEvidence) -> Finding | None:
    rates = evidence.rates
    if len(rates) < 2 or max(rates) < DISAGREE * min(rates):
        return None
    return Finding(
        "repeats_disagree",
        f"The {len(rates)} repeats ran at {number(min(rates))} to {number(max(rates))} requests/s, "
        f"{percent(max(rates) / min(rates) - 1)} apart, so a smaller difference between points "
        "means nothing. More repeats narrow the interval, and a quiet machine the spread.",
    )


def short_run(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    requests, batches, window_s = metrics.requests, metrics.batches, metrics.window_s
    is_enough = requests >= FEWEST_REQUESTS and window_s >= SHORTEST_WINDOW_S
    if not requests or (is_enough and not 0 < (batches or 0) < FEWEST_BATCHES):
        return None
    batched = "" if batches is None else f" and {batches:,} batches"
    text = (
        f"The window holds only {requests:,} measured requests{batched} in "
        f"{duration(window_s)}, so the rate is rough and the high percentiles rest on a few "
        "samples."
    )
    if not isinstance(evidence, RunEvidence):
        return Finding("short_run", f"{text} Record for longer.")
    # A run's length is given in one of two ways, which cannot be mixed.
    # One digit is enough, and lets a sweep's points share the finding.
    seconds, point = max(3, round(float(f"{window_s * 10:.1g}"))), evidence.point
    longer: Changes = {"duration_s": seconds}
    if point.duration_s is None:
        longer = {"episodes": math.ceil(point.episodes * min(seconds / window_s, 1000))}
    if not evidence.accepts(longer):
        return Finding("short_run", f"{text} Measure for longer.")
    return Finding("short_run", f"{text} Try {as_flags(longer)}.", longer)


def unstable(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if not metrics.requests or short_run(evidence):
        return None
    rates = [rate or 0.0 for rate in metrics.quarters_per_s]
    spread = (max(rates) - min(rates)) * len(rates) / sum(rates)
    # A batch's replies fall into one quarter together, and random arrivals vary by themselves.
    batches = metrics.batches or math.inf
    if metrics.target:  # it may answer all that is in flight at once
        batches = metrics.window_s / metrics.target.mean_latency_s
    noise = len(rates) / batches
    noise += len(rates) / metrics.learner.steps if metrics.learner else 0  # so do a step's
    noise += 2 * chance(metrics.requests / len(rates), evidence)
    if spread <= UNSTABLE + noise:
        return None
    remedy = "Leave out the warm-up with --skip, or record for longer."
    if metrics.cut_short:
        remedy = "Repeats and a quiet machine steady it."
    elif isinstance(evidence, RunEvidence):
        remedy = "A longer warm-up and window, repeats and a quiet machine all steady it."
    return Finding(
        "unstable",
        f"The window's quarters ran at {number(min(rates))} to {number(max(rates))} requests/s, "
        f"{percent(spread)} apart, so a smaller difference between runs means nothing. {remedy}",
    )


def clock_uncertain(evidence: Evidence) -> Finding | None:
    clock, latency = evidence.metrics.clock, evidence.metrics.observer_latency
    if unprobed := [name for name, offset in clock.offsets_s.items() if offset is None]:
        return Finding(
            "clock_uncertain",
            f"The clocks of {', '.join(unprobed)} are uncorrected: they were never probed, and are "
            "placed by their wall clock. Times between hosts may be off by any amount. Start one "
            "process with `listen` and one on each other host with `connect`.",
        )
    stages = evidence.metrics.stages_s.known()
    transits = {name: stages[name].p50 for name in ("to_agent", "to_observer") if name in stages}
    bound_s = clock.worst_bound_s
    if not (bound_s and latency and transits and bound_s >= min(transits.values()) / 2):
        return None
    name = min(transits, key=transits.__getitem__)
    return Finding(
        "clock_uncertain",
        f"The clocks are known to within {duration(bound_s)}, which rivals `{name}` at "
        f"{duration(transits[name])}. Read to_agent and to_observer as a sum, which is exact, "
        f"as is the latency of {duration(latency.p50)}.",
    )
