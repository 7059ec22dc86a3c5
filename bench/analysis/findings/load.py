"""Findings about an open loop, and the randomness of its arrivals."""

import math

from bench.analysis.findings.evidence import Evidence, RunEvidence
from bench.analysis.result import Finding
from bench.analysis.units import number


def chance(count: float, evidence: Evidence) -> float:
    """Three standard deviations of a count of random arrivals, as a share of it."""
    if not (isinstance(evidence, RunEvidence) and evidence.point.rate):
        return 0
    return 3 / math.sqrt(max(count, 1)) if evidence.point.arrivals == "poisson" else 0


def overloaded(evidence: Evidence) -> Finding | None:
    load, window_s = evidence.metrics.open_loop, evidence.metrics.window_s
    if not load:
        return None
    expected = load.offered_per_s * window_s
    margin = 0.05 + chance(expected, evidence) + 1 / max(expected, 1)
    # A mild overload hides in that margin, but its queue grows all the time.
    quarters = load.quarters_p50_s
    growth_s = quarters[-1] - quarters[0] if quarters == sorted(quarters) else 0
    is_growing = growth_s > max(0.02 * window_s, quarters[0] / 2, 0.02)
    if load.achieved_per_s >= load.offered_per_s * (1 - margin) and not is_growing:
        return None
    return Finding(
        "overloaded",
        f"Only {number(load.achieved_per_s)} of the {number(load.offered_per_s)} requests/s "
        f"offered were served, and {load.never_sent:,} were never sent. Latency grows for as "
        f"long as the run lasts, so its percentiles describe no steady state. Try --rate "
        f"{load.achieved_per_s * 0.8:.3g}, or raise the limit named next.",
    )
