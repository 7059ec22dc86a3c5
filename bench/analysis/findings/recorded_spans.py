"""Findings that name the spans of a user's program which keep its model from serving."""

from collections.abc import Sequence

from bench.analysis.findings.evidence import RecordingEvidence
from bench.analysis.result import Finding, SpanShare
from bench.analysis.units import percent

_NOTABLE = 0.1  # of the window
_MOST_NAMED, _MANY_STEPS = 3, 20


def idle_in_span(evidence: RecordingEvidence, remedy: str = "") -> Finding | None:
    time = evidence.metrics.agent_time
    if not (time and sum(span.share for span in evidence.idle_spans) >= _NOTABLE):
        return None
    busy = "the device is busy" if evidence.device_spans else "batches run"
    return Finding(
        "idle_in_span",
        f"No batch runs during {_named(evidence.idle_spans)}, while {busy} for "
        f"{percent(time.forward)}. {remedy or _remedy_for_idling(evidence)}",
    )


def _remedy_for_idling(evidence: RecordingEvidence) -> str:
    span = evidence.idle_spans[0]
    if span.count >= max(evidence.metrics.batches / 2, _MANY_STEPS):
        return (
            f"`{span.name}` and the model take turns at every step. Make that work cheaper or "
            "spread it over more cores, or let two groups alternate, so that one works while the "
            "other is in the model."
        )
    return (
        "Overlap that work with serving: move it to a process or device of its own, or do it less "
        "often."
    )


def device_shared(evidence: RecordingEvidence) -> Finding | None:
    time, spans = evidence.metrics.agent_time, evidence.device_spans
    share = sum(span.share for span in spans)
    if not (time and share >= _NOTABLE):
        return None
    return Finding(
        "device_shared",
        f"The model's device is busy for {percent(time.forward)} of the time: with "
        f"{_named(spans[:_MOST_NAMED])}, and with batches for "
        f"{percent(max(time.forward - share, 0))}. That work takes the device from serving, so "
        "give it a device of its own, make it cheaper, or do it less often.",
    )


def _named(spans: Sequence[SpanShare]) -> str:
    return " and ".join(
        f"`{span.name}` in {span.process} ({percent(span.share)} of the time)" for span in spans
    )
