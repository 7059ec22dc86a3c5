"""What a recording shows of the user's own learner: who waits for it, and the weights' age."""

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.blocked import same_process
from bench.analysis.read.events import Events, rows_by
from bench.analysis.read.recordings import Recording
from bench.analysis.result import BlockingSpan, Times
from bench.analysis.statistics import summary
from bench.store import tables

_AS_GOOD = 0.8  # of what the best span explains; of those, the shortest says the most
_LEAST = 0.25  # of all blocked time; a process that is busy for less explains nothing
_MOST_NAMES = 50  # of one process, by their time


def find_blocking_span(events: Events, recordings: list[Recording]) -> BlockingSpan | None:
    """The process that is most often busy while workers are blocked, and the span that it is in.

    Each counts from its first span to its last, which leaves out its start-up.
    """
    workers = {
        index: Intervals(*process.blocked)
        for index, process in enumerate(events.processes)
        if process.blocked
    }
    found: list[tuple[float, BlockingSpan]] = []
    for recording in recordings if workers else []:
        spans = _busy_spans(recording)
        busy = Intervals.union([when for _, when in spans]).within(*events.window)
        if not busy.total or any(_is_file_of(recordings[index], recording) for index in workers):
            continue
        blocked = [each.within(busy.starts[0], busy.ends[-1]) for each in workers.values()]
        explained = [sum(map(when.shared_with, blocked)) for _, when in spans]
        in_any = sum(map(busy.shared_with, blocked))
        if in_any < _LEAST * sum(each.within(*events.window).total for each in workers.values()):
            continue
        near = [each for each, own in zip(spans, explained) if own >= _AS_GOOD * max(explained)]
        name, _ = min(near, key=lambda span: span[1].total)
        share = in_any / max(sum(each.total for each in blocked), 1)
        busy_share = busy.total / float(busy.ends[-1] - busy.starts[0])
        found.append((in_any, BlockingSpan(recording.name, name, share, busy_share)))
    return max(found, key=lambda each: each[0])[1] if found else None


def _is_file_of(worker: Recording, recording: Recording) -> bool:
    return recording is worker or bool(worker.server and same_process(worker, recording))


def _busy_spans(recording: Recording) -> list[tuple[str, Intervals]]:
    """Its spans by name, without the time that it is idle in them."""
    own = recording.columns
    waits, spans = own.rows(tables.IDLE_SPAN), own.rows(tables.SPAN, tables.DEVICE_SPAN)
    totals = np.bincount(own.name[spans], own.end[spans] - own.start[spans])
    spans = spans[np.isin(own.name[spans], np.argsort(totals)[-_MOST_NAMES:])]
    found = []
    for name, rows in rows_by(own.name[spans]):
        rows = spans[rows]
        idle = waits[np.isin(own.thread[waits], own.thread[rows])]
        busy = Intervals(own.start[rows], own.end[rows])
        busy = busy.without(Intervals(own.start[idle], own.end[idle]))
        found.append((recording.vocabulary.names[name], busy))
    return found


def weights_age(events: Events, recordings: list[Recording]) -> Times | None:
    """Over a server's replies from weights that `update` published."""
    batches, published = events.batches, np.full(len(events.batches), np.nan)
    for agent, info in events.agents.items():
        if not recordings[agent].server:
            continue
        spans = recordings[agent].events  # an agent's only spans are its updates
        for model, name in info.models.items():
            own = [each for each in spans if each.args.get("model") == name]
            rows = np.flatnonzero((batches.agent == agent) & (batches.model == model))
            # A name can be used again, so the version is that of the last update before the batch.
            last = np.searchsorted([each.end for each in own], batches.closed[rows], "right")
            ends = np.array([np.nan, *(each.end for each in own)])[last]
            published[rows] = np.where(batches.version[rows] > 0, ends, np.nan)
    ages = events.requests.received - events.of_batch(published)
    return summary(ages[events.measured] / 1e9)
