"""Where an agent's time went in the window, and what its observers did while it waited."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.group import Group
from bench.analysis.intervals import Intervals
from bench.analysis.stages import Transit
from bench.timeline.tables import CLOSE_REASONS

SHARES = ("forward", "host", "filling", "no_requests")
MEANWHILE = ("thinking", "request_in_transit", "reply_in_transit", "not_due")


@dataclass(frozen=True)
class AgentTime:
    forward: Intervals
    filling: Intervals
    no_requests: Intervals


def cut_time(group: Group, agent: int) -> AgentTime:
    batches = group.batches.take(group.batches.agent == agent)
    start, end = group.window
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
    if other := group.processes[agent].other_work:
        waits = [wait.without(other) for wait in waits]
    forward = Intervals(batches.forward_start, batches.forward_end)
    return AgentTime(*(intervals.within(start, end) for intervals in (forward, *waits)))


def shares(group: Group, time: AgentTime) -> dict[str, float]:
    length = group.window[1] - group.window[0]
    parts = {name: intervals.total / length for name, intervals in vars(time).items()}
    parts["host"] = max(1 - sum(parts.values()), 0)
    return {name: parts[name] for name in SHARES}


def meanwhile(
    group: Group, agent: int, waits: Intervals, transit: Transit, open_loop: bool
) -> dict[str, float]:
    """Shares of the window that add up to `waits`, by how long requests spent in each state."""
    requests = group.requests
    own: np.ndarray | slice = slice(None)
    if len(group.agents) > 1:
        own = group.of_batch(group.batches.agent) == agent

    def during(starts: np.ndarray, ends: np.ndarray) -> float:
        return float(waits.covered(starts[own], ends[own]).sum())

    left = requests.replied if group.transport else group.of_batch(group.batches.done)
    weights = [
        during(requests.think_start, requests.sent) + during(transit.delivered, requests.received),
        during(requests.sent, transit.arrived),
        during(left, transit.delivered),
    ]
    weights.append(max(waits.total - sum(weights), 0) if open_loop else 0)
    scale = waits.total / (group.window[1] - group.window[0]) / (sum(weights) or 1)
    return {name: weight * scale for name, weight in zip(MEANWHILE, weights)}
