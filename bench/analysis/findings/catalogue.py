"""Every finding, most important first. Each gives its evidence, what it costs and what to try."""

from collections.abc import Callable

from bench.analysis.findings import profiled, recorded, validity, waste
from bench.analysis.findings.bottleneck import find_bottleneck
from bench.analysis.findings.evidence import Evidence, RecordingEvidence, RunEvidence
from bench.analysis.findings.load import (
    emulation_late,
    emulation_uneven,
    is_overloaded,
    keeps_up,
    overloaded,
)
from bench.analysis.result import Finding

# Findings that say how far the figures can be trusted. The others say what the figures mean.
WARNINGS = {
    "gpu_not_traced",
    "cpu_saturated",
    "machine_busy",
    "short_run",
    "unstable",
    "repeats_disagree",
    "clock_uncertain",
    "first_calls",
    "stalls",
    "emulation_late",
    "emulation_uneven",
}


def find(evidence: Evidence) -> list[Finding]:
    if not isinstance(evidence, RunEvidence):
        found = [finding for check in _RECORDING_CHECKS if (finding := check(evidence))]
        if evidence.servers.settings:
            found = recorded.with_server_findings(found, evidence)
        return sorted(found, key=lambda each: each.code in WARNINGS)
    if late := emulation_late(evidence):
        # The load was not the one asked for, so nothing can be said of the server.
        return [late, *(finding for check in _MACHINE_CHECKS if (finding := check(evidence)))]
    found = [finding for check in _RUN_CHECKS if (finding := check(evidence))]
    if distortions := [each for each in found if each.code in _DISTORTING and each.changes]:
        # The costs that were measured are not the point's own, so no forecast from them holds.
        if overload := overloaded(evidence, with_remedy=False):
            distortions.append(overload)
        return distortions + [each for each in found if each.code in _STILL_TRUE]
    if any(each.code == "slow_observer" for each in found):  # which says why batches wait
        return [each for each in found if each.code != "waiting_to_fill"]
    return found


def _shared_device_or_bottleneck(evidence: RecordingEvidence) -> Finding | None:
    """Where the user's spans share the device, `forward` is not the model's alone."""
    return recorded.device_shared(evidence) or _bottleneck(evidence)


def _bottleneck(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if metrics.open_loop and not is_overloaded(evidence):
        return None  # the offered rate is the limit
    return find_bottleneck(evidence) if metrics.requests and metrics.mean_batch else None


_DISTORTING = {"too_many_threads", "first_calls"}
_STILL_TRUE = WARNINGS - _DISTORTING - {"stalls"}  # a distortion shows up as stalls
_MACHINE_CHECKS = (validity.machine_busy, validity.cpu_saturated)
_RUN_CHECKS: list[Callable[[RunEvidence], Finding | None]] = [
    waste.too_many_threads,
    waste.first_calls,
    overloaded,
    _bottleneck,
    waste.waiting_to_fill,
    keeps_up,
    waste.stalls,
    profiled.launch_bound_in_run,
    profiled.not_traced_in_run,
    waste.agents_unbalanced,
    waste.batch_cannot_fill,
    emulation_uneven,
    validity.machine_busy,
    validity.cpu_saturated,
    validity.short_run,
    validity.repeats_disagree,
    validity.unstable,
    validity.clock_uncertain,
]
_RECORDING_CHECKS: list[Callable[[RecordingEvidence], Finding | None]] = [
    recorded.idle_in_span,
    _shared_device_or_bottleneck,
    waste.agents_unbalanced,
    validity.short_run,
    validity.unstable,
    validity.clock_uncertain,
]
