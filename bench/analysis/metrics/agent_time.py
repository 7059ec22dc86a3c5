"""Where an agent's time went in the window, and what its observers did while it waited."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.stages import Transit, by_observer, left_agent
from bench.analysis.read.events import Events
from bench.analysis.result import AgentTime, IdleSplit
from bench.store.tables import CLOSE_REASONS


@dataclass(frozen=True)
class AgentStates:
    """When an agent was in each state. The rest of the window is its own work."""

    forward: Intervals
    filling: Intervals
    no_requests: Intervals


def cut_time(events: Events, agent: int) -> AgentStates:
    batches = events.batches.take(events.batches.agent == agent)
    start, end = events.window
    first_read = np.fmin(batches.first_read, batches.closed)
    free = np.maximum.accumulate(np.append(first_read.min(initial=start), batches.done))
    last_free, free = free[-1], free[:-1]
    # The agent slept for `waited` before each batch. Until the batch's first request was read,
    # that is `no_requests`, and from then on `filling`.
    other = events.processes[agent].other_work
    # Other work interrupts that sleep. It is counted in here, and cut out of the waits below.
    waited = batches.waited + (other.covered(free, batches.closed) if other else 0)
    waited = np.clip(waited, 0, np.maximum(batches.closed - free, 0))
    empty = np.clip(first_read - free, 0, waited)
    # A batch that filled was open only until its last request; waking up after that is own work.
    has_filled = np.isin(batches.reason, [CLOSE_REASONS.index(name) for name in ("all_in", "full")])
    open_until = np.where(has_filled, batches.last_read, batches.closed)
    waits = [
        Intervals(np.maximum(open_until - (waited - empty), free + empty), open_until),
        Intervals(np.append(free, last_free), np.append(free + empty, end)),
    ]
    if other:
        waits = [wait.without(other) for wait in waits]
    forward = Intervals(batches.forward_start, batches.forward_end)
    if on_device := events.processes[agent].device_work:
        forward = Intervals.union([forward, on_device])
        waits = [wait.without(on_device) for wait in waits]
    return AgentStates(*(intervals.within(start, end) for intervals in (forward, *waits)))


def shares(events: Events, time: AgentStates) -> AgentTime:
    length = events.window[1] - events.window[0]
    forward, filling, no_requests = (
        intervals.total / length for intervals in (time.forward, time.filling, time.no_requests)
    )
    host = max(1 - (forward + filling + no_requests), 0.0)
    # A recording shows a server's own work only if it has spans or times a device, and tells the
    # two waits apart only if it says when requests were received.
    servers = [events.processes[agent] for agent in events.agents]
    is_timed = bool((events.batches.forward_start != events.batches.closed).any())
    is_exact = events.source != "recording"
    knows_host = is_exact or is_timed or any(each.other_work for each in servers)
    knows_filling = is_exact or not np.isnan(events.batches.first_read).all()
    return AgentTime(
        forward=forward,
        host=host if knows_host else None,
        filling=filling if knows_filling else None,
        no_requests=no_requests,
    )


def work_during_forward(events: Events, agent: int, time: AgentStates) -> float | None:
    """The share of the window in which the agent worked on other batches while the model ran."""
    if not events.setup.overlaps:
        return None
    batches = events.batches.take(events.batches.agent == agent)
    work = Intervals(batches.closed, np.minimum(batches.submitted, batches.forward_start))
    work = work.joined(batches.ready, batches.done)
    reading = float(batches.read_during_forward[events.inside(batches.closed)].sum())
    overlapped = min(time.forward.shared_with(work) + reading, time.forward.total)
    return overlapped / (events.window[1] - events.window[0])


def split_idle_time(
    events: Events, agent: int, time: AgentStates, transit: Transit
) -> list[IdleSplit]:
    """`no_requests` and `filling`, each split by what the agent's observers were doing.

    An observer with several games is in the first of the states that any of them is in. Emulated
    workers and a server's clients each count for themselves.
    """
    requests, waits = events.requests, (time.no_requests, time.filling)
    is_own = events.of_batch(events.batches.agent) == agent
    states = [
        (requests.think_start, requests.sent),
        (requests.sent, transit.arrived),
        (left_agent(events), transit.delivered),
    ]
    so_far = np.zeros((len(waits), len(states) + 1))  # each column includes those before it
    known = []
    for observer, rows in by_observer(events):
        if not len(rows := rows[is_own[rows]]):
            continue
        union = Intervals(np.zeros(0), np.zeros(0))
        blocked = events.processes[observer].blocked or (np.zeros(0), np.zeros(0))
        own_states = [*((starts[rows], ends[rows]) for starts, ends in states), blocked]
        for state, (starts, ends) in enumerate(own_states):
            if events.has_independent_games:
                times = [wait.covered(starts, ends).sum() for wait in waits]
                so_far[:, state:] += np.array(times)[:, None]
                continue
            union = union.joined(starts, ends)
            so_far[:, state] += [wait.shared_with(union) for wait in waits]
        known += [Intervals(*each) for each in own_states] if events.source == "server" else []
    if events.source == "server":  # where no client accounts for a wait, they idle, or think
        explained = Intervals.union(known)
        so_far += np.array([wait.total - wait.shared_with(explained) for wait in waits])[:, None]
    splits = []
    for wait, own in zip(waits, so_far):
        not_due = max(wait.total - own[-1], 0) if events.setup.rate else 0
        weights = np.insert(np.diff(own, prepend=0), len(states), not_due).clip(0)
        scale = wait.total / (events.window[1] - events.window[0]) / (weights.sum() or 1)
        splits.append(IdleSplit(*(weights * scale).tolist()))
    return splits
