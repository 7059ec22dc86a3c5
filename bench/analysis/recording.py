"""From a user's recordings and profiles to a report, through the same metrics as a run."""

import time
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RecordingEvidence
from bench.analysis.findings.profiled import find_in_trace
from bench.analysis.metrics.own_learner import find_blocking_span, weights_age
from bench.analysis.metrics.profile import summarise_trace
from bench.analysis.metrics.spans import find_device_spans, find_idle_spans, summarise_spans
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.events import Batches, Events, Process, Profiled, Requests, Setup
from bench.analysis.read.recording_events import RecordedEvents, read_events
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.report import RecordingReport, RecordingSummary, TraceSummary
from bench.analysis.result import RecordingResult, Unpaired
from bench.analysis.units import duration
from bench.analysis.view import view_of_program
from bench.errors import BadInput
from bench.store.profiler_trace import ProfilerTrace

_YEAR_9999_S = 253_370_764_800


@dataclass(frozen=True)
class _AlignedTrace:
    """A trace of torch.profiler, on the clock of the recordings that it belongs to."""

    trace: ProfilerTrace
    profiled: Profiled
    process: int | None  # index into the recordings, if the profiled process has one


def analyse_program(
    found: Recordings | None, traces: list[ProfilerTrace], skip: int, trace_requests: int | None
) -> RecordingReport:
    recordings = found.processes if found else []
    if found:
        recorded = read_events(found, skip)
        aligned = [_align_with_recordings(trace, found) for trace in traces]
    else:
        recorded = _nothing_recorded(min(trace.wall_ns for trace in traces), traces[0])
        aligned = [_align_alone(trace, recorded.events.wall_ns) for trace in traces]
    events, notes = recorded.events, list(recorded.events.notes)
    spans = summarise_spans(recordings, skip, notes)
    results = [_result(1, recorded, recordings, traces[0] if traces else None)]
    for point, trace in enumerate(traces[1:], 2):
        results.append(_result(point, _nothing_recorded(0, trace), [], trace))
    processes, profiled = _with_profiles(events.processes if found else [], aligned)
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


def _result(
    point: int, recorded: RecordedEvents, recordings: list[Recording], trace: ProfilerTrace | None
) -> RecordingResult:
    metrics = summarise(recorded.events)
    idle_spans, device_spans = find_idle_spans(recorded, recordings), find_device_spans(recorded)
    blocked_by = find_blocking_span(recorded.events, recordings)
    age = weights_age(recorded.events, recordings)
    evidence = RecordingEvidence(
        metrics, recorded.events, recorded.servers, idle_spans, device_spans, blocked_by, age
    )
    findings, profile = find(evidence), None
    if trace:
        # On the trace's own clock, so that it gives the same figures with and without recordings.
        profile = summarise_trace(_align_alone(trace, trace.wall_ns).profiled)
        findings += find_in_trace(profile)
        metrics = structs.replace(metrics, window_s=metrics.window_s or profile.window_s)
    return RecordingResult(
        **structs.asdict(metrics),
        point=point,
        notes=[],
        profile=profile,
        idle_spans=idle_spans,
        device_spans=device_spans,
        blocked_by=blocked_by,
        weights_age_s=age,
        window=recorded.window,
        unpaired=recorded.unpaired,
        findings=findings,
    )


def _with_profiles(
    recorded: list[Process], aligned: list[_AlignedTrace]
) -> tuple[list[Process], list[str]]:
    """The processes of the merged trace, and for each profile the name of its own."""
    processes, names = list(recorded), []
    for each in aligned:
        index = each.process
        if index is None or processes[index].profiled:
            index, process = len(processes), _process_of(each.trace)
            is_taken = any(other.name == process.name for other in processes)
            processes.append(replace(process, name=str(each.trace.path)) if is_taken else process)
        processes[index] = replace(processes[index], profiled=each.profiled)
        names.append(processes[index].name)
    return processes, names


def _summary(recording: Recording) -> RecordingSummary:
    served = recording.server.tables if recording.server else {}
    return RecordingSummary(
        host=recording.header.host,
        pid=recording.header.pid,
        name=recording.name,
        events=len(recording.columns) + sum(map(len, served.values())),
        dropped=recording.dropped,
        clock="corrected" if recording.fit else "uncorrected",
        ending=recording.ending,
    )


def _align_alone(trace: ProfilerTrace, wall_ns: int) -> _AlignedTrace:
    """Put the trace on a clock that starts at that time of day."""
    ahead_ns = float(trace.wall_ns - wall_ns)
    return _AlignedTrace(trace, Profiled.of(trace.table, trace.names, lambda t: t + ahead_ns), None)


def _align_with_recordings(trace: ProfilerTrace, found: Recordings) -> _AlignedTrace:
    """Align by the time of day, which the profiler stamps with and each recording samples."""
    hosts = {each.header.host for each in found.processes}
    on_host = [p for p in found.processes if trace.host not in hosts or p.header.host == trace.host]
    overlapping = [each for each in on_host if _time_apart(trace, each) <= 0]
    if not overlapping:
        apart_ns = min(_time_apart(trace, each) for each in on_host)
        raise BadInput(
            f"{trace.path} is not of the same run as the recordings: they lie "
            f"{duration(apart_ns / 1e9)} apart. Report on each by itself."
        )
    own = [each for each in overlapping if each.header.pid == trace.pid]
    if len({each.header.clock_host for each in own or overlapping}) > 1:
        raise BadInput(
            f"{trace.path} does not say on which of the recordings' hosts it was made; call "
            "timeline.start in the profiled process, or name only its host's folder"
        )
    recording = (own or overlapping)[0]
    # The nearest reading, in case the time of day was set in between.
    wall_ns, own_ns = min(recording.wall_readings, key=lambda pair: abs(pair[0] - trace.wall_ns))

    def correct(times: np.ndarray) -> np.ndarray:
        stamps = times + (trace.wall_ns - wall_ns + own_ns)
        return recording.placement.correct(stamps, found.origin_ns)

    index = found.processes.index(recording) if own else None
    return _AlignedTrace(trace, Profiled.of(trace.table, trace.names, correct), index)


def _time_apart(trace: ProfilerTrace, recording: Recording) -> int:
    """The gap between the two, in nanoseconds. It is negative if they overlap."""
    header, (wall_ns, own_ns) = recording.header, recording.wall_readings[-1]
    ended_ns = wall_ns + header.flushed_ns - own_ns
    trace_ended_ns = trace.wall_ns + int(trace.table["end"].max())
    return max(header.started_wall_ns - trace_ended_ns, trace.wall_ns - ended_ns)
