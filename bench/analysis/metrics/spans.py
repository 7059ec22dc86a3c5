"""The statistics of a recorded program's spans and marks."""

from collections import Counter, defaultdict

import numpy as np
from msgspec import Struct

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Events
from bench.analysis.read.iterations import NAMED, intervals_of, number, title_of
from bench.analysis.read.recordings import ON_DEVICE, Recording
from bench.analysis.result import IdleSpan
from bench.store import tables

# A span explains idle time if it holds this share of it, and batches all but cease during it.
_SHARE_OF_IDLE, _CEASED = 0.15, 0.2


class SpanTimes(Struct, frozen=True):
    mean: float
    median: float
    p95: float
    min: float
    max: float


class NamedSpans(Struct, frozen=True, kw_only=True):
    """All spans, or marks, of one name in one process."""

    process: str
    name: str
    count: int
    duration_s: SpanTimes | None
    gap_s: SpanTimes | None


class MeanIteration(Struct, frozen=True, kw_only=True):
    process: str
    iterations: int
    mean_s: float
    active_s: float
    idle_s: float


class Spans(Struct, frozen=True):
    names: list[NamedSpans]
    iterations: list[MeanIteration]


def summarise_spans(processes: list[Recording], skip: int) -> Spans | None:
    names, loops = [], []
    for process in processes:
        numbered = number(process.events, skip)
        names += _by_name(process, [is_kept for _, is_kept in numbered])
        if any(e.kind == tables.IDLE_SPAN or "iteration" in e.args for e in process.events):
            loops += _by_iteration(process, numbered)
    return Spans(names, loops) if names else None


def _by_name(process: Recording, kept: list[bool]) -> list[NamedSpans]:
    counts: Counter[str] = Counter()
    durations, gaps = defaultdict(list), defaultdict(list)
    # A gap runs from the last thing to happen on the track: an end, or an enclosing span's start.
    last: dict[str, float] = {}
    open_ends: dict[str, list[float]] = defaultdict(list)
    for event, is_kept in zip(process.events, kept):
        track = event.args["device"] if event.kind in ON_DEVICE else event.thread
        ended = [end for end in open_ends[track] if end <= event.start]
        open_ends[track] = [end for end in open_ends[track] if end > event.start] + [event.end]
        if is_kept and event.kind in NAMED:
            title = title_of(event)
            counts[title] += 1
            if event.kind != tables.MARK:
                durations[title].append(event.end - event.start)
            if track in last:
                gaps[title].append(event.start - max([last[track], *ended]))
        last[track] = event.start
    return [
        NamedSpans(
            process=process.name,
            name=title,
            count=count,
            duration_s=_figures(durations[title]),
            gap_s=_figures(gaps[title]),
        )
        for title, count in counts.items()
    ]


def _figures(times_ns: list[float]) -> SpanTimes | None:
    if not times_ns:
        return None
    times = np.array(times_ns) / 1e9
    figures = [times.mean(), *np.percentile(times, (50, 95, 0, 100))]
    return SpanTimes(*map(float, figures))


def _by_iteration(
    process: Recording, numbered: list[tuple[str | None, bool]]
) -> list[MeanIteration]:
    """An iteration lasts until the next begins, and the last until its last event ends."""
    has_numbers = any(iteration for iteration, _ in numbered)
    starts: dict[str | None, float] = {}
    end = 0.0
    for event, (iteration, is_kept) in zip(process.events, numbered):
        if is_kept and (iteration or not has_numbers):
            starts.setdefault(iteration, event.start)
            end = max(end, event.end)
    if not starts:
        return []
    start, count = min(starts.values()), len(starts)
    idle = intervals_of([e for e in process.events if e.kind == tables.IDLE_SPAN])
    mean_s, idle_s = (end - start) / count / 1e9, idle.within(start, end).total / count / 1e9
    iteration_times = MeanIteration(
        process=process.name,
        iterations=count,
        mean_s=mean_s,
        active_s=mean_s - idle_s,
        idle_s=idle_s,
    )
    return [iteration_times]


def find_idle_spans(events: Events, recordings: list[Recording]) -> list[IdleSpan]:
    start, end = events.window
    busy = Intervals(events.batches.forward_start, events.batches.forward_end).within(start, end)
    if not busy.total:
        return []
    found: list[IdleSpan] = []
    for recording in recordings:
        by_name = defaultdict(list)
        for event in recording.events:
            if event.kind in (tables.SPAN, tables.DEVICE_SPAN):
                by_name[event.name].append(event)
        for name, spans in by_name.items():
            own = intervals_of(spans).within(start, end)
            during = busy.shared_with(own)
            has_ceased = during * (end - start) <= _CEASED * busy.total * own.total
            if has_ceased and own.total - during > _SHARE_OF_IDLE * (end - start - busy.total):
                share = (own.total - during) / (end - start)
                found.append(IdleSpan(recording.name, name, share))
    return sorted(found, key=lambda span: -span.share)[:3]
