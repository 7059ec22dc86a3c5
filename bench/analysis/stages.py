"""Cut each request's latency into stages that add up to it exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.analysis.group import Group
from bench.analysis.intervals import Intervals

STAGES = ("backlog", "to_agent", "queue", "prepare", "forward", "reply", "to_observer", "unread")
_FEWEST_SAMPLES = 10  # of the usual transit time; the first few requests of a run are slow


@dataclass(frozen=True)
class Transit:
    """When each request, and each reply, got there. It may have been read only later."""

    arrived: np.ndarray
    delivered: np.ndarray


def find_transit(group: Group) -> Transit:
    requests = group.requests
    if not group.served:
        return Transit(requests.read, requests.replied)
    arrived, delivered = requests.read.copy(), requests.received.copy()
    agent_of, left = group.of_batch(group.batches.agent), left_agent(group)
    # RPC's threads read a request while a batch runs; a serving loop cannot.
    loop_reads = not (group.transport or "").startswith("rpc")
    busy = {agent: _busy(group, agent) for agent in group.agents if loop_reads}
    for observer, rows in by_observer(group):
        sent, read, received = requests.sent[rows], requests.read[rows], requests.received[rows]
        trips = [group.processes[index].round_trip_ns for index in (observer, *group.agents)]
        half_trip = max(trips) / 2
        for agent, intervals in busy.items():
            if (own := agent_of[rows] == agent).any():
                lay = intervals.meets(sent[own], read[own])
                usual = _usual(read[own] - sent[own], lay, half_trip)
                arrived[rows[own][lay]] = np.minimum(read[own], sent[own] + usual)[lay]
        if not group.transport:
            continue  # a recording does not say what its observers were doing
        thinking = Intervals(requests.think_start[rows], sent).covered(left[rows], received)
        if thinking.any():
            took = received - left[rows]
            usual = _usual(took, thinking > 0, half_trip)
            delivered[rows] -= np.fmax(np.minimum(thinking, took - usual), 0)
    return Transit(arrived, delivered)


def stages(group: Group, transit: Transit) -> Iterator[tuple[str, np.ndarray]]:
    """Each stage of each request, one array at a time. NaN where it does not apply."""
    requests, batches = group.requests, group.batches
    nothing = np.full(len(requests), np.nan)
    recorded = group.transport is None
    yield "backlog", nothing if recorded else requests.sent - requests.due
    yield "to_agent", transit.arrived - requests.sent if group.served else nothing
    closed, started = group.of_batch(batches.closed), group.of_batch(batches.forward_start)
    yield "queue", closed - (transit.arrived if group.served else requests.sent)
    # A recorded batch on the host is all `forward`.
    yield "prepare", nothing if recorded and not np.nansum(started - closed) else started - closed
    del closed
    ended = group.of_batch(batches.forward_end)
    yield "forward", ended - started
    del started
    yield "reply", requests.replied - ended
    yield "to_observer", transit.delivered - left_agent(group) if group.served else nothing
    yield "unread", nothing if recorded else requests.received - transit.delivered


def left_agent(group: Group) -> np.ndarray:
    """A recording has no stamp for the reply, so its way back starts at the batch's end."""
    return group.requests.replied if group.transport else group.of_batch(group.batches.forward_end)


def _busy(group: Group, agent: int) -> Intervals:
    own = group.batches.agent == agent
    batches, other = (
        (group.batches.closed[own], group.batches.done[own]),
        group.processes[agent].other_work,
    )
    return other.joined(*batches) if other else Intervals(*batches)


def by_observer(group: Group) -> Iterator[tuple[int, np.ndarray]]:
    observer = group.requests.observer
    order = np.argsort(observer, kind="stable")
    indexes, firsts = np.unique(observer[order], return_index=True)
    return zip(indexes.tolist(), np.split(order, firsts[1:]))


def _usual(took: np.ndarray, was_held: np.ndarray, fallback: float) -> float:
    clear = took[~was_held & np.isfinite(took)]
    return round(np.median(clear) if len(clear) >= _FEWEST_SAMPLES else fallback)
