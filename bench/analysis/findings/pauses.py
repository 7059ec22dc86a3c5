"""Findings about time that is lost in a few long moments."""

from collections import defaultdict

from bench.analysis.findings.evidence import Evidence, RunEvidence
from bench.analysis.result import Changes, Finding, Stalls
from bench.analysis.units import duration, percent
from bench.plan import limits
from bench.plan.changes import as_flags

STALLED = 0.05  # of the time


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
