"""A recorded loop: which iteration each event is in, and the statistics of its spans and marks."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.recordings import ON_DEVICE, Event, Recording
from bench.store import tables

NAMED = (tables.MARK, tables.SPAN, tables.IDLE_SPAN, tables.DEVICE_SPAN)


def number(events: list[Event], skip: int) -> list[tuple[str | None, bool]]:
    """Each event's iteration, and whether `skip` keeps it.

    An event that names none is in the one last named. If none ever is, `skip` leaves out the
    first events of each name.
    """
    current: str | None = None
    places: dict[str | None, int] = {}
    iterations = []
    for event in events:
        own = str(event.args["iteration"]) if "iteration" in event.args else None
        if own is not None:
            places.setdefault(own, len(places))
            current = current if event.kind in ON_DEVICE else own  # a device runs behind its host
        iterations.append(own or current)
    if places:
        return [(each, places.get(each, -1) >= skip or not skip) for each in iterations]
    seen: Counter[tuple[int, str]] = Counter()
    kept: list[tuple[str | None, bool]] = []
    for event in events:
        name = event.kind, event.name if event.kind in NAMED else ""
        seen[name] += 1
        kept.append((None, seen[name] > skip))
    return kept


def intervals_of(events: list[Event]) -> Intervals:
    return Intervals(*np.array([(e.start, e.end) for e in events]).reshape(-1, 2).T)


def title_of(event: Event) -> str:
    return f"{event.name} [{event.args['device']}]" if event.kind in ON_DEVICE else event.name


def summarise_spans(processes: list[Recording], skip: int) -> dict[str, Any] | None:
    names, loops = [], []
    for process in processes:
        numbered = number(process.events, skip)
        names += _by_name(process, [is_kept for _, is_kept in numbered])
        if any(e.kind == tables.IDLE_SPAN or "iteration" in e.args for e in process.events):
            loops += _by_iteration(process, numbered)
    return {"names": names, "iterations": loops} if names else None


def _by_name(process: Recording, kept: list[bool]) -> list[dict[str, Any]]:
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
        {
            "process": process.name,
            "name": title,
            "count": count,
            "duration_s": _figures(durations[title]),
            "gap_s": _figures(gaps[title]),
        }
        for title, count in counts.items()
    ]


def _figures(times_ns: list[float]) -> dict[str, float] | None:
    if not times_ns:
        return None
    times = np.array(times_ns) / 1e9
    figures = [times.mean(), *np.percentile(times, (50, 95, 0, 100))]
    return dict(zip(("mean", "median", "p95", "min", "max"), map(float, figures)))


def _by_iteration(
    process: Recording, numbered: list[tuple[str | None, bool]]
) -> list[dict[str, Any]]:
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
    times = {"mean_s": mean_s, "active_s": mean_s - idle_s, "idle_s": idle_s}
    return [{"process": process.name, "iterations": count, **times}]
