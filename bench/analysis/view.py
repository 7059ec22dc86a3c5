"""The part of a measurement that the trace and the charts show: no more than Perfetto can open."""

from dataclasses import dataclass, replace

import numpy as np

from bench.analysis.metrics.stalls import StallsOf, find_stalls
from bench.analysis.read.events import Events, Slice
from bench.analysis.read.recorded_columns import NAMED, ON_DEVICE
from bench.analysis.read.recordings import Event, Recording
from bench.analysis.units import duration
from bench.store import tables

REQUESTS = 100_000  # by default, and as many spans; each request makes a dozen events of the trace
_PROFILED_A_REQUEST = 2
_LONGEST = 1000  # spans and profiled events that are shown wherever they lie
_QUANTILES = np.append(np.linspace(0, 0.99, 100), [0.995, 0.999, 1])


@dataclass(frozen=True)
class View:
    """What the trace and the charts show of one measurement."""

    title: str
    excerpt: Events
    window: tuple[float, float]
    latency_s: tuple[np.ndarray, np.ndarray]  # values, and the share of requests up to each
    batch_sizes: tuple[np.ndarray, np.ndarray]  # sizes, and how often each ran
    stalls: list[StallsOf]

    @staticmethod
    def of(title: str, events: Events, requests: int, start: float = 0) -> "View":
        latency = (events.requests.received - events.requests.due)[events.measured] / 1e9
        shares = _QUANTILES if len(latency) else np.zeros(0)
        sizes = events.batches.states[events.inside(events.batches.closed)]
        return View(
            title=title,
            excerpt=events.excerpt(requests, start),
            window=events.window,
            latency_s=(np.quantile(latency, shares) if len(latency) else shares, shares),
            batch_sizes=np.unique(sizes, return_counts=True),
            stalls=find_stalls(events),
        )


def view_of_program(
    events: Events, recordings: list[Recording], trace_requests: int | None, notes: list[str]
) -> View:
    """The first processes of `events` are the recordings. Adds a note if anything is left out."""
    requests = REQUESTS if trace_requests is None else trace_requests
    budget = max(requests, REQUESTS)
    profile_of = {i: each.profiled for i, each in enumerate(events.processes) if each.profiled}
    profiles = profile_of.values()
    # Where not all can be shown, the part that was profiled is the one to look at.
    start = min((float(each.start.min()) for each in profiles), default=events.window[0])
    served = len(events.requests) or len(events.batches)
    view = View.of("the recording", events, requests, start if served > requests else 0)
    named = [each.columns.rows(*NAMED) for each in recordings]
    spans = _choose(
        [
            (each.columns.start[rows], each.columns.end[rows])
            for each, rows in zip(recordings, named)
        ],
        budget,
        start,
    )
    profiled = _choose(
        [(each.start, each.end) for each in profiles], budget * _PROFILED_A_REQUEST, -np.inf
    )
    processes = [replace(each, other_work=None, device_work=None) for each in events.processes]
    for index, (each, rows, chosen) in enumerate(zip(recordings, named, spans)):
        slices = [_slice(event) for event in each.events_at(rows[chosen])]
        processes[index] = replace(processes[index], slices=slices)
    for (index, profile), chosen in zip(profile_of.items(), profiled):
        processes[index] = replace(processes[index], profiled=profile.take(chosen))
    counts = {
        "requests" if len(events.requests) else "batches": (min(requests, served), served),
        "spans and marks": (sum(map(len, spans)), sum(map(len, named))),
        "events of the profiler": (sum(map(len, profiled)), sum(map(len, profiles))),
    }
    if cut := [f"{n:,} of the {of:,} {what}" for what, (n, of) in counts.items() if n < of]:
        enough = requests if len(cut) == 1 and served > requests else budget
        notes.append(
            f"So that it opens, the trace shows at most {' and '.join(cut)}, from "
            f"{duration(max(start, 0) / 1e9)} on. The figures count all. A --trace_requests above "
            f"{enough:,} shows more."
        )
    return replace(view, excerpt=replace(view.excerpt, processes=processes))


def _choose(
    times: list[tuple[np.ndarray, np.ndarray]], most: int, start: float
) -> list[np.ndarray]:
    """Choose `most` events to show, from each process's starts and ends. Returns its rows."""
    sizes = [len(starts) for starts, _ in times]
    if sum(sizes) <= most:
        return [np.arange(size) for size in sizes]
    starts, ends = (np.concatenate(column) for column in zip(*times))
    # By priority: the longest, then those from `start` on, then those just before it.
    priority = np.where(starts >= start, starts, 2 * starts.max() - starts)
    priority[np.argpartition(starts - ends, _LONGEST)[:_LONGEST]] = -np.inf
    is_chosen = np.zeros(len(starts), bool)
    is_chosen[np.argpartition(priority, most)[:most]] = True
    return [np.flatnonzero(part) for part in np.split(is_chosen, np.cumsum(sizes)[:-1])]


def _slice(event: Event) -> Slice:
    return Slice(
        track=f"spans on {event.args['device']}" if event.kind in ON_DEVICE else event.thread,
        name=event.name,
        start=event.start,
        end=None if event.kind == tables.MARK else event.end,
        args=event.args | {"idle": True} if event.kind == tables.IDLE_SPAN else event.args,
    )
