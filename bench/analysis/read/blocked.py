"""A worker's `idle=True` spans are time in which it is blocked, and neither thinks nor asks."""

from dataclasses import replace

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Events, rows_by
from bench.analysis.read.recordings import Recording
from bench.store import tables


def same_process(one: Recording, other: Recording) -> bool:
    """A server's client has no file of its own, but its process may have recorded one."""
    return (one.header.clock_host, one.header.pid) == (other.header.clock_host, other.header.pid)


def with_blocked_time(events: Events, recordings: list[Recording]) -> Events:
    """Also takes that time out of the requests' thinking, in place."""
    requests, processes = events.requests, list(events.processes)
    for index, rows in rows_by(requests.observer):
        worker = recordings[index]
        files = [r for r in recordings if same_process(r, worker)] if worker.server else [worker]
        idle = Intervals.union([_idle_spans(each) for each in files])
        if not idle.total:
            continue
        # A span around a request is that request's latency.
        idle = idle.without(Intervals(requests.sent[rows], requests.received[rows]))
        processes[index] = replace(processes[index], blocked=(idle.starts, idle.ends))
        requests.think_start[rows] += idle.covered(requests.think_start[rows], requests.sent[rows])
    return replace(events, processes=processes)


def _idle_spans(recording: Recording) -> Intervals:
    """Of the threads that make requests, if it is known which do."""
    own = recording.columns
    spans, asking = own.rows(tables.IDLE_SPAN), own.thread[own.rows(tables.REQUEST)]
    if len(asking):
        spans = spans[np.isin(own.thread[spans], asking)]
    return Intervals(own.start[spans], own.end[spans])
