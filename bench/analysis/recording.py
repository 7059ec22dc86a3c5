"""From a user's recordings and profiles to a report, through the same metrics as a run."""

import time
from dataclasses import replace

from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RecordingEvidence
from bench.analysis.findings.profiled import find_in_trace
from bench.analysis.metrics.profile import summarise_trace
from bench.analysis.metrics.spans import find_device_spans, find_idle_spans, summarise_spans
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.events import Batches, Events, Process, Requests, Setup
from bench.analysis.read.placed_traces import PlacedTrace, place_alone, place_among
from bench.analysis.read.recording_events import RecordedEvents, read_events
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.report import RecordingReport, RecordingSummary, TraceSummary
from bench.analysis.result import RecordingResult, Unpaired
from bench.analysis.view import view_of_program
from bench.store.profiler_trace import ProfilerTrace

_YEAR_9999_S = 253_370_764_800


def analyse_program(
    found: Recordings | None, traces: list[ProfilerTrace], skip: int, trace_requests: int | None
) -> RecordingReport:
    recordings = found.processes if found else []
    if found:
        recorded = read_events(found, skip)
        placed = [place_among(trace, found) for trace in traces]
    else:
        recorded = _nothing_recorded(min(trace.wall_ns for trace in traces), traces[0])
        placed = [place_alone(trace, recorded.events.wall_ns) for trace in traces]
    events, notes = recorded.events, list(recorded.events.notes)
    spans = summarise_spans(recordings, skip, notes)
    results = [_result(recorded, recordings)]
    results += [_result(_nothing_recorded(0, trace), []) for trace in traces[1:]]
    for index, each in enumerate(placed):
        results[index] = _with_profile(results[index], index + 1, each)
    processes, profiled = _with_profiles(events.processes if found else [], placed)
    view = view_of_program(replace(events, processes=processes), recordings, trace_requests, notes)
    results[0] = structs.replace(results[0], notes=notes)
    started_s = min(max(events.wall_ns // 10**9, 0), _YEAR_9999_S)
    return RecordingReport(
        started=time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(started_s)),
        results=results,
        views=[view],
        skip=skip,
        recordings=[_summary(each) for each in recordings],
        profiler_traces=[
            TraceSummary(
                file=str(trace.path),
                process=name,
                devices=trace.device_names,
                events=len(trace.table),
            )
            for trace, name in zip(traces, profiled)
        ],
        spans=spans,
    )


def _nothing_recorded(wall_ns: int, trace: ProfilerTrace) -> RecordedEvents:
    events = Events(
        source="recording",
        setup=Setup(),
        processes=[_process_of(trace)],
        requests=Requests.join([]),
        batches=Batches.join([]),
        wall_ns=wall_ns,
    )
    return RecordedEvents(events, None, Unpaired(requests=0, receipts=0, batch_keys=0), {})


def _process_of(trace: ProfilerTrace) -> Process:
    return Process(name=trace.path.name, role="recorded", host=trace.host or "unknown")


def _result(recorded: RecordedEvents, recordings: list[Recording]) -> RecordingResult:
    metrics = summarise(recorded.events)
    idle_spans, device_spans = find_idle_spans(recorded, recordings), find_device_spans(recorded)
    evidence = RecordingEvidence(
        metrics, recorded.events, recorded.servers, idle_spans, device_spans
    )
    return RecordingResult(
        **structs.asdict(metrics),
        point=1,
        notes=[],
        profile=None,
        idle_spans=idle_spans,
        device_spans=device_spans,
        window=recorded.window,
        unpaired=recorded.unpaired,
        findings=find(evidence),
    )


def _with_profile(result: RecordingResult, point: int, placed: PlacedTrace) -> RecordingResult:
    # On the trace's own clock, so that it gives the same figures with and without recordings.
    profile = summarise_trace(place_alone(placed.trace, placed.trace.wall_ns).profiled)
    return structs.replace(
        result,
        point=point,
        profile=profile,
        window_s=result.window_s or profile.window_s,
        findings=result.findings + find_in_trace(profile),
    )


def _with_profiles(
    recorded: list[Process], placed: list[PlacedTrace]
) -> tuple[list[Process], list[str]]:
    """The processes of the merged trace, and for each profile the name of its own."""
    processes, names = list(recorded), []
    for each in placed:
        index = each.process
        if index is None or processes[index].profiled:
            index, process = len(processes), _process_of(each.trace)
            is_taken = any(other.name == process.name for other in processes)
            processes.append(replace(process, name=str(each.trace.path)) if is_taken else process)
        processes[index] = replace(processes[index], profiled=each.profiled)
        names.append(processes[index].name)
    return processes, names


def _summary(recording: Recording) -> RecordingSummary:
    return RecordingSummary(
        host=recording.header.host,
        pid=recording.header.pid,
        name=recording.name,
        events=len(recording.columns) + (recording.server.events if recording.server else 0),
        dropped=recording.dropped,
        clock="corrected" if recording.fit else "uncorrected",
        ending=recording.ending,
    )
