"""Every finding, most important first. Each gives its evidence, what it costs and what to try."""

from collections.abc import Callable

from bench.analysis.findings import validity, waste
from bench.analysis.findings.bottleneck import find_bottleneck
from bench.analysis.findings.evidence import Evidence, RecordingEvidence, RunEvidence
from bench.analysis.findings.load import overloaded
from bench.analysis.result import Finding


def find(evidence: Evidence) -> list[Finding]:
    if isinstance(evidence, RunEvidence):
        found = [check(evidence) for check in _FOR_A_RUN]
    else:
        found = [check(evidence) for check in _FOR_A_RECORDING]
    return [finding for finding in found if finding]


def _bottleneck(evidence: Evidence) -> Finding | None:
    metrics = evidence.metrics
    if metrics.open_loop and not overloaded(evidence):
        return None  # the offered rate is the limit
    return find_bottleneck(evidence) if metrics.requests and metrics.mean_batch else None


_FOR_A_RUN: list[Callable[[RunEvidence], Finding | None]] = [
    overloaded,
    _bottleneck,
    waste.launch_bound,
    waste.agents_unbalanced,
    waste.waiting_to_fill,
    waste.batch_cannot_fill,
    validity.cpu_saturated,
    validity.short_run,
    validity.unstable,
    validity.clock_uncertain,
]
_FOR_A_RECORDING: list[Callable[[RecordingEvidence], Finding | None]] = [
    waste.idle_in_span,
    _bottleneck,
    waste.agents_unbalanced,
    validity.short_run,
    validity.unstable,
    validity.clock_uncertain,
]
