"""The statistics of a recorded program's spans and marks."""

import numpy as np
from msgspec import Struct

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import rows_by
from bench.analysis.read.recorded_columns import NAMED, ON_DEVICE, Recorded, iterations_of, kept_by
from bench.analysis.read.recording_events import RecordedEvents
from bench.analysis.read.recordings import Recording
from bench.analysis.result import IdleSpan, SpanShare
from bench.store import tables

# A span explains idle time if it holds this share of it, and batches all but cease during it.
_SHARE_OF_IDLE, _CEASED = 0.15, 0.2
_MOST_NAMES = 1000  # of one process; more come from putting a number into the name
_MOST_DEVICE_SPANS = 10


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


def summarise_spans(processes: list[Recording], skip: int, notes: list[str]) -> Spans | None:
    names, loops = [], []
    for process in processes:
        events = process.columns
        is_kept = kept_by(skip, events)
        names += _by_name(process, is_kept, notes)
        if len(events.rows(tables.IDLE_SPAN)) or (events.iteration >= 0).any():
            loops += _by_iteration(process, is_kept)
    return Spans(names, loops) if names else None


def _by_name(process: Recording, is_kept: np.ndarray, notes: list[str]) -> list[NamedSpans]:
    events, vocabulary = process.columns, process.vocabulary
    named = np.flatnonzero(is_kept & np.isin(events.kind, NAMED))
    if not len(named):
        return []
    gaps = _gaps(events)[named]
    lengths = np.where(events.kind[named] == tables.MARK, np.nan, events.end[named])
    lengths -= events.start[named]
    # A span's time on a device is a name of its own.
    device = np.where(events.kind[named] == tables.DEVICE_SPAN, events.device[named], -1)
    titles = events.name[named].astype(np.int64) * (len(vocabulary.devices) + 1) + device + 1
    groups = [rows for _, rows in rows_by(titles)]
    if len(groups) > _MOST_NAMES:
        notes.append(
            f"{process.name} uses {len(groups):,} names, and the tables list the {_MOST_NAMES:,} "
            'with the most time. Pass what varies as an argument: span("game", number=7).'
        )
        totals = np.bincount(np.unique(titles, return_inverse=True)[1], np.nan_to_num(lengths))
        groups = [groups[each] for each in np.argsort(-totals, kind="stable")[:_MOST_NAMES]]
    found = []
    for rows in sorted(groups, key=lambda rows: rows[0]):
        name, on = vocabulary.names[events.name[named[rows[0]]]], device[rows[0]]
        spans = NamedSpans(
            process=process.name,
            name=f"{name} [{vocabulary.devices[on]}]" if on >= 0 else name,
            count=len(rows),
            duration_s=_figures(lengths[rows]),
            gap_s=_figures(gaps[rows]),
        )
        found.append(spans)
    return found


def _gaps(events: Recorded) -> np.ndarray:
    """A gap runs from the last thing to happen on the track: an end, or an enclosing start."""
    gaps = np.full(len(events), np.nan)
    track = np.where(np.isin(events.kind, ON_DEVICE), ~events.device, events.thread)
    for _, rows in rows_by(track):
        starts, ends = events.start[rows], events.end[rows]
        ends = np.append(-np.inf, np.sort(ends[ends > starts]))
        last_end = ends[np.searchsorted(ends, starts[1:], side="right") - 1]
        gaps[rows[1:]] = starts[1:] - np.maximum(starts[:-1], last_end)
    return gaps


def _figures(times_ns: np.ndarray) -> SpanTimes | None:
    times = times_ns[~np.isnan(times_ns)] / 1e9
    if not len(times):
        return None
    figures = [times.mean(), *np.percentile(times, (50, 95, 0, 100))]
    return SpanTimes(*map(float, figures))


def _by_iteration(process: Recording, is_kept: np.ndarray) -> list[MeanIteration]:
    """An iteration lasts until the next begins, and the last until its last event ends."""
    events, iteration = process.columns, iterations_of(process.columns)
    if (iteration >= 0).any():
        is_kept = is_kept & (iteration >= 0)
    if not is_kept.any():
        return []
    start, end = float(events.start[is_kept].min()), float(events.end[is_kept].max())
    count, waits = len(np.unique(iteration[is_kept])), events.rows(tables.IDLE_SPAN)
    idle = Intervals(events.start[waits], events.end[waits]).within(start, end)
    mean_s, idle_s = (end - start) / count / 1e9, idle.total / count / 1e9
    iteration_times = MeanIteration(
        process=process.name,
        iterations=count,
        mean_s=mean_s,
        active_s=mean_s - idle_s,
        idle_s=idle_s,
    )
    return [iteration_times]


def find_idle_spans(recorded: RecordedEvents, recordings: list[Recording]) -> list[IdleSpan]:
    """The spans during which no device runs, the costliest first."""
    batches, (start, end) = recorded.events.batches, recorded.events.window
    serving = Intervals(batches.forward_start, batches.forward_end)
    other = [each.when for own in recorded.device_work.values() for each in own]
    busy = Intervals.union([serving, *other]).within(start, end)
    if not busy.total:
        return []
    least_ns, found = _SHARE_OF_IDLE * (end - start - busy.total), []
    for recording in recordings:
        events = recording.columns
        spans = events.rows(tables.SPAN, tables.DEVICE_SPAN)
        totals = np.bincount(events.name[spans], events.end[spans] - events.start[spans])
        spans = spans[totals[events.name[spans]] > least_ns]
        for name, rows in rows_by(events.name[spans]):
            own = Intervals(events.start[spans[rows]], events.end[spans[rows]]).within(start, end)
            during = busy.shared_with(own)
            has_ceased = during * (end - start) <= _CEASED * busy.total * own.total
            if has_ceased and own.total - during > least_ns:
                share = (own.total - during) / (end - start)
                title = recording.vocabulary.names[name]
                found.append(IdleSpan(recording.name, title, share, len(own.starts)))
    return sorted(found, key=lambda span: -span.share)[:3]


def find_device_spans(recorded: RecordedEvents) -> list[SpanShare]:
    """The part of `forward` that is no batch, by span. Like it, a mean over the servers."""
    batches, (start, end) = recorded.events.batches, recorded.events.window
    shares: dict[tuple[str, str], float] = {}
    for agent, works in recorded.device_work.items() if end > start else []:
        own = batches.agent == agent
        counted = Intervals(batches.forward_start[own], batches.forward_end[own])
        for work in sorted(works, key=lambda work: -work.when.total)[:_MOST_DEVICE_SPANS]:
            when = work.when.within(start, end)
            share = (when.total - counted.shared_with(when)) / (end - start)
            key = work.process, work.name
            shares[key] = shares.get(key, 0) + share / len(recorded.device_work)
            counted = Intervals.union([counted, when])  # or nested spans would count twice
    found = [SpanShare(*key, share) for key, share in shares.items() if share > 1e-6]
    return sorted(found, key=lambda span: -span.share)
