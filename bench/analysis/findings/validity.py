"""Findings that say how far the figures can be trusted."""

import math

from bench.analysis.findings.evidence import Evidence, RunEvidence, cores_are_full
from bench.analysis.findings.load import chance
from bench.analysis.result import Finding
from bench.analysis.units import duration, number, percent

FEWEST_REQUESTS, FEWEST_BATCHES, SHORTEST_WINDOW_S = 200, 20, 0.2
UNSTABLE = 0.1


def cpu_saturated(evidence: RunEvidence) -> Finding | None:
    cpu = evidence.metrics.cpu
    if not (cpu and cores_are_full(evidence.metrics)):
        return None
    return Finding(
        "cpu_saturated",
        f"Our processes used {cpu.used:.1f} of the {cpu.cores:g} cores of {cpu.host}. "
        "Waiting for a core counts into every stage, so each looks slower than it is. Measure on "
        "as many cores as you will use, or with fewer --observers.",
    )


def short_run(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    requests, batches, window_s = metrics.requests, metrics.batches, metrics.window_s
    is_enough = requests >= FEWEST_REQUESTS and window_s >= SHORTEST_WINDOW_S
    if not requests or (is_enough and not 0 < batches < FEWEST_BATCHES):
        return None
    remedy = "Record for longer."
    if isinstance(evidence, RunEvidence):
        remedy = f"Try --duration_s {max(3, math.ceil(window_s * 10))}."
    return Finding(
        "short_run",
        f"The window holds only {requests:,} requests and {batches:,} batches in "
        f"{duration(window_s)}, so the rate is rough and the high percentiles rest on a few "
        f"samples. {remedy}",
    )


def unstable(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if not metrics.requests or short_run(evidence):
        return None
    rates = [rate or 0.0 for rate in metrics.quarters_per_s]
    spread = (max(rates) - min(rates)) * len(rates) / sum(rates)
    # A batch's replies fall into one quarter together, and random arrivals vary by themselves.
    noise = len(rates) / (metrics.batches or math.inf)
    noise += 2 * chance(metrics.requests / len(rates), evidence)
    if spread <= UNSTABLE + noise:
        return None
    remedy = "Leave out the warm-up with --skip, or record for longer."
    if isinstance(evidence, RunEvidence):
        remedy = "Try a longer --warmup_s and --duration_s, --repeats 5, and a quiet machine."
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
