"""Where an agent's time went in the window, and what its observers did while it waited."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.stages import Transit, by_observer, left_agent
from bench.analysis.read.events import Events
from bench.store.tables import CLOSE_REASONS

SHARES = ("forward", "host", "filling", "no_requests")
MEANWHILE = ("thinking", "request_in_transit", "reply_in_transit", "not_due")


@dataclass(frozen=True)
class AgentTime:
    forward: Intervals
    filling: Intervals
    no_requests: Intervals


def cut_time(events: Events, agent: int) -> AgentTime:
    batches = events.batches.take(events.batches.agent == agent)
    start, end = events.window
    first_read = np.fmin(batches.first_read, batches.closed)
    free = np.maximum.accumulate(np.append(first_read.min(initial=start), batches.done))
    last_free, free = free[-1], free[:-1]
    # Of the time that it was blocked, the part before the batch's first request had none.
    waited = np.clip(batches.waited, 0, np.maximum(batches.closed - free, 0))
    empty = np.clip(first_read - free, 0, waited)
    # A batch that filled was open only until its last request; waking up after that is own work.
    has_filled = (batches.reason >= 0) & (batches.reason != CLOSE_REASONS.index("deadline"))
    open_until = np.where(has_filled, batches.last_read, batches.closed)
    waits = [
        Intervals(np.maximum(open_until - (waited - empty), free + empty), open_until),
        Intervals(np.append(free, last_free), np.append(free + empty, end)),
    ]
    if other := events.processes[agent].other_work:
        waits = [wait.without(other) for wait in waits]
    forward = Intervals(batches.forward_start, batches.forward_end)
    return AgentTime(*(intervals.within(start, end) for intervals in (forward, *waits)))


def shares(events: Events, time: AgentTime) -> dict[str, float]:
    length = events.window[1] - events.window[0]
    parts = {name: intervals.total / length for name, intervals in vars(time).items()}
    parts["host"] = max(1 - sum(parts.values()), 0)
    return {name: parts[name] for name in SHARES}


def meanwhile(
    events: Events, agent: int, time: AgentTime, transit: Transit, open_loop: bool
) -> list[dict[str, float]]:
    """`no_requests` and `filling`, each split by what the agent's observers were doing.

    An observer with several games is in the first of the states that any of them is in.
    """
    requests, waits = events.requests, (time.no_requests, time.filling)
    is_own = events.of_batch(events.batches.agent) == agent
    states = [
        (requests.think_start, requests.sent),
        (requests.sent, transit.arrived),
        (left_agent(events), transit.delivered),
    ]
    so_far = np.zeros((len(waits), len(states)))
    for _, rows in by_observer(events):
        rows, union = rows[is_own[rows]], Intervals(np.zeros(0), np.zeros(0))
        for state, (starts, ends) in enumerate(states):
            union = union.joined(starts[rows], ends[rows])
            so_far[:, state] += [wait.shared_with(union) for wait in waits]
    splits = []
    for wait, own in zip(waits, so_far):
        not_due = max(wait.total - own[-1], 0) if open_loop else 0
        weights = np.append(np.diff(own, prepend=0), not_due).clip(0)
        scale = wait.total / (events.window[1] - events.window[0]) / (weights.sum() or 1)
        splits.append(dict(zip(MEANWHILE, (weights * scale).tolist())))
    return splits
