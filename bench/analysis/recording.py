"""From recordings to a report, through the same metrics and findings as a run."""

import time

from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RecordingEvidence
from bench.analysis.metrics.spans import find_idle_spans, summarise_spans
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.recording_events import events_of
from bench.analysis.read.recordings import Recordings
from bench.analysis.report import RecordingReport, RecordingSummary
from bench.analysis.result import RecordingResult
from bench.analysis.view import View

_TRACE_REQUESTS = 100_000


def analyse_recordings(found: Recordings, skip: int, trace_requests: int | None) -> RecordingReport:
    events = events_of(found, skip)
    metrics, idle_spans = summarise(events), find_idle_spans(events, found.processes)
    result = RecordingResult(
        **structs.asdict(metrics),
        point=1,
        notes=list(events.notes),
        profile=None,
        idle_spans=idle_spans,
        findings=find(RecordingEvidence(metrics, idle_spans)),
    )
    recordings = [
        RecordingSummary(
            host=each.header.host,
            pid=each.header.pid,
            name=each.name,
            events=len(each.events),
            dropped=each.dropped,
            clock="corrected" if each.fit else "uncorrected",
        )
        for each in found.processes
    ]
    shown = _TRACE_REQUESTS if trace_requests is None else trace_requests
    return RecordingReport(
        started=time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(found.wall_ns // 10**9)),
        results=[result],
        views=[View.of("the recording", events, shown)],
        skip=skip,
        recordings=recordings,
        spans=summarise_spans(found.processes, skip),
    )
