"""Put a trace of torch.profiler on the clock of the recordings that it belongs to."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.read.events import Profiled
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.units import duration
from bench.errors import BadInput
from bench.store.profiler_trace import ProfilerTrace


@dataclass(frozen=True)
class PlacedTrace:
    trace: ProfilerTrace
    profiled: Profiled
    process: int | None  # index into the recordings, if the profiled process has one


def place_alone(trace: ProfilerTrace, wall_ns: int) -> PlacedTrace:
    """Put the trace on a clock that starts at that time of day."""
    ahead_ns = float(trace.wall_ns - wall_ns)
    return PlacedTrace(trace, Profiled.of(trace.table, trace.names, lambda t: t + ahead_ns), None)


def place_among(trace: ProfilerTrace, found: Recordings) -> PlacedTrace:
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
    return PlacedTrace(trace, Profiled.of(trace.table, trace.names, correct), index)


def _time_apart(trace: ProfilerTrace, recording: Recording) -> int:
    """The gap between the two, in nanoseconds. It is negative if they overlap."""
    header, (wall_ns, own_ns) = recording.header, recording.wall_readings[-1]
    ended_ns = wall_ns + header.flushed_ns - own_ns
    trace_ended_ns = trace.wall_ns + int(trace.table["end"].max())
    return max(header.started_wall_ns - trace_ended_ns, trace.wall_ns - ended_ns)
