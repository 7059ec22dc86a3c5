"""Every finding, most important first. Each gives its evidence, what it costs and what to try."""

from collections.abc import Callable

from bench.analysis.findings import learner, profiled, recorded, robots, target, validity, waste
from bench.analysis.findings.bottleneck import find_bottleneck
from bench.analysis.findings.evidence import (
    NO_SERVER_SETTING,
    NO_SURE_SETTING,
    Evidence,
    RecordingEvidence,
    RunEvidence,
)
from bench.analysis.findings.load import (
    emulation_late,
    emulation_uneven,
    is_overloaded,
    keeps_up,
    overloaded,
)
from bench.analysis.result import Finding

Check = Callable[[RunEvidence], Finding | None]
# Findings that say how far the figures can be trusted. The others say what the figures mean.
WARNINGS = {
    "gpu_not_traced",
    "failed_requests",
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
        if blocked := learner.workers_blocked(evidence):
            is_limit = blocked.code != "waiting_for_steps"
            found = [each for each in found if _holds_if_blocked(each, evidence, is_limit)]
            found.insert(0 if is_limit else len(found), blocked)
        return sorted(found, key=lambda each: each.code in WARNINGS)
    if evidence.metrics.invalid:
        return _found_by([target.failed_requests], evidence)
    if evidence.point.control_hz:
        found = _found_by(_ROBOT_CHECKS, evidence)
        is_our_fault = any(each.code == "emulation_late" for each in found)
        return [each for each in found if each.code in WARNINGS or not is_our_fault]
    if late := emulation_late(evidence):
        # The load was not the one asked for, so nothing can be said of the server.
        return [late, *_found_by([target.failed_requests, *_MACHINE_CHECKS], evidence)]
    if evidence.point.target:
        return _found_by(_TARGET_CHECKS, evidence)
    found = _found_by(_RUN_CHECKS, evidence)
    if distortions := [each for each in found if each.code in _DISTORTING and each.changes]:
        # The costs that were measured are not the point's own, so no forecast from them holds.
        if overload := overloaded(evidence, with_remedy=False):
            distortions.append(overload)
        return distortions + [each for each in found if each.code in _STILL_TRUE]
    if bound := learner.learner_bound(evidence):  # then no change of the server raises the rate
        return [bound, *(each for each in found if each.code in WARNINGS)]
    if learner.turns_cost_most(evidence):
        found.sort(key=lambda each: each.code != "waiting_for_steps")
    if any(each.code == "slow_observer" for each in found):  # which says why batches wait
        return [each for each in found if each.code != "waiting_to_fill"]
    return found


def _found_by(checks: list[Check], evidence: RunEvidence) -> list[Finding]:
    return [finding for check in checks if (finding := check(evidence))]


def without_repetition(findings: list[Finding]) -> list[Finding]:
    """For reading: findings that say the same thing, or end in the same remedy, become one."""
    codes, shown = {each.code for each in findings}, list[Finding]()
    for finding in findings:
        if not codes.isdisjoint(_SAID_BY.get(finding.code, ())):
            continue
        remedy = finding.text.rpartition(". ")[2]
        for index, earlier in enumerate(shown):
            if finding.changes and earlier.text.endswith(f" {remedy}"):
                cause = earlier.text.removesuffix(remedy)
                for opening in (NO_SERVER_SETTING, *NO_SURE_SETTING.values()):
                    cause = cause.removesuffix(opening)
                shown[index] = Finding(earlier.code, cause + finding.text, earlier.changes)
                break
        else:
            shown.append(finding)
    return shown


def _holds_if_blocked(finding: Finding, evidence: RecordingEvidence, is_limit: bool) -> bool:
    """The server idles for the same cause as the workers, and there is only one limit."""
    span, idle = evidence.blocked_by, evidence.idle_spans
    if finding.code == "idle_in_span":
        return not span or span.process != idle[0].process
    return not (is_limit and finding.code.endswith("_bound"))


def _shared_device_or_bottleneck(evidence: RecordingEvidence) -> Finding | None:
    """Where the user's spans share the device, `forward` is not the model's alone."""
    return recorded.device_shared(evidence) or _bottleneck(evidence)


def _bottleneck(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if metrics.open_loop and not is_overloaded(evidence):
        return None  # the offered rate is the limit
    return find_bottleneck(evidence) if metrics.requests and metrics.mean_batch else None


# For some findings, the others that already say as much.
_SAID_BY = {
    "cpu_saturated": ("cpu_bound", "too_many_threads"),
    "unstable": ("repeats_disagree", "machine_busy"),
}
_DISTORTING = {"too_many_threads", "first_calls"}
_STILL_TRUE = WARNINGS - _DISTORTING - {"stalls"}  # a distortion shows up as stalls
_MACHINE_CHECKS = (validity.machine_busy, validity.cpu_saturated)
_VALIDITY_CHECKS: list[Check] = [
    emulation_uneven,
    *_MACHINE_CHECKS,
    validity.short_run,
    validity.repeats_disagree,
    validity.unstable,
    validity.clock_uncertain,
]
_TARGET_CHECKS: list[Check] = [
    target.our_own_limit,
    overloaded,
    target.target_keeps_up,
    target.server_time,
    target.failed_requests,
    *_VALIDITY_CHECKS,
]
_ROBOT_CHECKS: list[Check] = [
    robots.robots_verdict,
    robots.timers_late,
    waste.too_many_threads,
    waste.first_calls,
    waste.stalls,
    target.failed_requests,
    *_MACHINE_CHECKS,
    robots.few_chunks,
]
_RUN_CHECKS: list[Check] = [
    waste.too_many_threads,
    waste.first_calls,
    overloaded,
    _bottleneck,
    learner.taking_turns_with_learner,
    learner.frequent_updates,
    waste.waiting_to_fill,
    keeps_up,
    waste.stalls,
    profiled.launch_bound_in_run,
    profiled.not_traced_in_run,
    waste.agents_unbalanced,
    waste.batch_cannot_fill,
    *_VALIDITY_CHECKS,
]
_RECORDING_CHECKS: list[Callable[[RecordingEvidence], Finding | None]] = [
    recorded.idle_in_span,
    _shared_device_or_bottleneck,
    waste.agents_unbalanced,
    validity.short_run,
    validity.unstable,
    validity.clock_uncertain,
]
