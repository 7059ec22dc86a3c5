"""Cut each request's latency into stages that add up to it exactly."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Batches, Events, rows_by

_FEWEST_SAMPLES = 10  # of the usual transit time; the first few requests of a run are slow


@dataclass(frozen=True)
class Transit:
    """When each request, and each reply, got there. It may have been read only later."""

    arrived: np.ndarray
    delivered: np.ndarray


def find_transit(events: Events) -> Transit:
    requests = events.requests
    if not events.served:
        return Transit(requests.read, _ready_without_server(events))
    arrived, delivered = requests.read.copy(), requests.received.copy()
    agent_of, left = events.of_batch(events.batches.agent), left_agent(events)
    # RPC's threads read a request while a batch runs; a serving loop cannot.
    blocking = [] if events.setup.reads_during_batches else events.agents
    busy = {agent: _busy(events, agent) for agent in blocking}
    for observer, rows in by_observer(events):
        sent, read, received = requests.sent[rows], requests.read[rows], requests.received[rows]
        trips = [
            events.processes[index].clock.round_trip_ns for index in (observer, *events.agents)
        ]
        half_trip = max(trips) / 2
        for agent, intervals in busy.items():
            if (own := agent_of[rows] == agent).any():
                was_held = intervals.meets(sent[own], read[own])
                usual = _usual(read[own] - sent[own], was_held, half_trip)
                arrived[rows[own][was_held]] = np.minimum(read[own], sent[own] + usual)[was_held]
        if events.source == "recording":
            continue  # a recording does not say what its observers were doing
        if events.has_independent_games:
            continue  # one game's thinking does not keep another from its reply
        thinking = Intervals(requests.think_start[rows], sent).covered(left[rows], received)
        if thinking.any():
            took = received - left[rows]
            usual = _usual(took, thinking > 0, half_trip)
            delivered[rows] -= np.fmax(np.minimum(thinking, took - usual), 0)
    return Transit(arrived, delivered)


def stages(events: Events, transit: Transit) -> Iterator[tuple[str, np.ndarray]]:
    """Each stage of each request, one array at a time. NaN where it does not apply."""
    requests, batches = events.requests, events.batches
    nothing = np.full(len(requests), np.nan)
    recorded = events.source == "recording"
    yield "backlog", nothing if recorded else requests.sent - requests.due
    yield "to_agent", transit.arrived - requests.sent if events.served else nothing
    closed, started = events.of_batch(batches.closed), events.of_batch(batches.forward_start)
    if events.setup.overlaps:  # waiting for the batch before is queueing, wherever the states lie
        closed += events.of_batch(_wait_for_device(batches))
    yield "queue", closed - (transit.arrived if events.served else requests.sent)
    # A recorded batch on the host is all `forward`.
    yield "prepare", nothing if recorded and not np.nansum(started - closed) else started - closed
    del closed
    ended = left_agent(events) if recorded else events.of_batch(batches.forward_end)
    yield "forward", ended - started
    del started
    yield "reply", (requests.replied if events.served else transit.delivered) - ended
    yield "to_observer", transit.delivered - left_agent(events) if events.served else nothing
    yield "unread", nothing if recorded else requests.received - transit.delivered


def left_agent(events: Events) -> np.ndarray:
    """When each reply was sent. `bench.timeline` has no such stamp, so the batch's end is used."""
    if events.source != "recording":
        return events.requests.replied
    ended, received = events.of_batch(events.batches.forward_end), events.requests.received
    # A server may reply inside the batch's span. Then the worker has its answer before that ends,
    # and by more than the clocks' error explains.
    clocks = [process.clock for process in events.processes]
    error = 2 * max(clock.bound_ns if clock.is_corrected else np.inf for clock in clocks)
    started = events.of_batch(events.batches.forward_start)
    return np.where(ended - received > error, np.maximum(received, started), ended)


def _wait_for_device(batches: Batches) -> np.ndarray:
    """How long each batch, once gathered, waited for the device to finish the one before."""
    is_first = np.diff(batches.agent, prepend=-1) != 0
    free = np.where(is_first, batches.gathered, np.roll(batches.forward_end, 1))
    return np.maximum(np.minimum(free, batches.forward_start) - batches.gathered, 0)


def _ready_without_server(events: Events) -> np.ndarray:
    """With overlap, an observer's own batch may end while it thinks, and then lies unread."""
    requests, ready = events.requests, events.requests.replied.copy()
    if events.setup.overlaps:
        ended = events.of_batch(events.batches.forward_end)
        for _, rows in by_observer(events):
            thinking = Intervals(requests.think_start[rows], requests.sent[rows])
            ready[rows] -= np.rint(thinking.covered(ended[rows], ready[rows]))
    return ready


def _busy(events: Events, agent: int) -> Intervals:
    """When the agent could not read requests."""
    own = events.batches.take(events.batches.agent == agent)
    busy = Intervals(own.closed, own.submitted).joined(own.awaited, own.done)
    other = events.processes[agent].other_work
    return busy.joined(other.starts, other.ends) if other else busy


def by_observer(events: Events) -> Iterator[tuple[int, np.ndarray]]:
    return rows_by(events.requests.observer)


def _usual(took: np.ndarray, was_held: np.ndarray, fallback: float) -> float:
    clear = took[~was_held & np.isfinite(took)]
    return round(np.median(clear) if len(clear) >= _FEWEST_SAMPLES else fallback)
