"""Where the observers' time went: thinking, awaiting a reply, or blocked."""

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.stages import by_observer
from bench.analysis.read.events import Events
from bench.analysis.result import ObserverTime

_NEVER = np.zeros(0), np.zeros(0)


def summarise_observer_time(events: Events) -> ObserverTime | None:
    """Thinking is all other time, such as an open loop's until its next request is due."""
    totals = np.zeros(3)  # all time, and the parts of it that are awaiting and blocked
    for observer, rows in by_observer(events):
        measure = _of_an_observer if events.source == "run" else _of_a_users_process
        if events.setup.emulated_workers:
            measure = _of_emulated_workers
        totals += measure(events, observer, rows)
    if not totals[0] > 0:
        return None
    awaiting, blocked = (totals[1:] / totals[0]).tolist()
    return ObserverTime(max(1 - awaiting - blocked, 0.0), awaiting, min(blocked, 1 - awaiting))


def _of_an_observer(events: Events, observer: int, rows: np.ndarray) -> list[float]:
    """With several games, it is blocked only if all of them are."""
    requests, (start, end) = events.requests, events.window
    thinking = Intervals(requests.think_start[rows], requests.sent[rows])
    awaiting = Intervals(requests.sent[rows], requests.received[rows]).within(start, end)
    blocked = Intervals(*events.processes[observer].blocked or _NEVER).within(start, end)
    if blocked.total:
        blocked = blocked.without(awaiting).without(thinking)
    return [end - start, awaiting.total - thinking.shared_with(awaiting), blocked.total]


def _of_emulated_workers(events: Events, observer: int, rows: np.ndarray) -> list[float]:
    requests, window = events.requests, events.window
    workers = events.setup.emulated_workers / sum(p.role == "observer" for p in events.processes)
    return [
        workers * (window[1] - window[0]),
        _sum_within(window, requests.sent[rows], requests.received[rows]),
        _sum_within(window, *events.processes[observer].blocked or _NEVER),
    ]


def _of_a_users_process(events: Events, observer: int, rows: np.ndarray) -> list[float]:
    """It counts from its first request to its last event, and once for each thread that asks."""
    sent, received = events.requests.sent[rows], events.requests.received[rows]
    blocked = Intervals(*events.processes[observer].blocked or _NEVER)
    start = max(events.window[0], sent.min())
    end = min(events.window[1], blocked.ends.max(initial=received.max()))
    under_way = np.arange(1, len(rows) + 1) - np.searchsorted(
        np.sort(received), np.sort(sent), "right"
    )
    threads = max(int(under_way.max()), 1)
    if end <= start:
        return [0, 0, 0]
    awaiting = _sum_within((start, end), sent, received)
    return [threads * (end - start), awaiting, threads * blocked.within(start, end).total]


def _sum_within(window: tuple[float, float], starts: np.ndarray, ends: np.ndarray) -> float:
    return float((np.clip(ends, *window) - np.clip(starts, *window)).clip(0).sum())
