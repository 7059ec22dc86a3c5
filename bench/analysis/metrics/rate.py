"""How much each request counts towards the window's rate.

One that lies across an edge of the window counts in part. Otherwise workers in step would make n
requests in n - 1 rounds, and a slow model or slow workers would seem faster.
"""

import numpy as np

from bench.analysis.metrics.learner import ALWAYS_BUSY
from bench.analysis.read.events import Events

_LONG_DRAIN, _THINKS = 0.05, 0.1  # of the window
_STEADY = 0.8


def shares_inside(events: Events) -> np.ndarray:
    if not events.setup.prorates_requests or events.whole_steps or not events.measured.any():
        return _answered_inside(events)
    requests, batches, setup = events.requests, events.batches, events.setup
    if events.robots:
        return _share_of_flight(events)
    # A stage that never rests sets the rate, also while a queue still builds up before it.
    running = _busy_share(events, batches.forward_start, batches.forward_end, len(events.agents))
    if running > ALWAYS_BUSY:
        of_batch = _share_of_stage(events, batches.forward_start, batches.forward_end)
        return np.nan_to_num(events.of_batch(of_batch)).astype(np.float32)
    if setup.rate:
        return _answered_inside(events) if setup.never_sent else _share_of_flight(events)
    thinks_about_games_in_turn = requests.game.any() and not setup.emulated_workers
    if not thinks_about_games_in_turn:
        return _share_of_round(events)
    observers = len(np.unique(requests.observer))
    thinking = _busy_share(events, requests.think_start, requests.sent, observers)
    if thinking > ALWAYS_BUSY:
        shares = _share_of_stage(events, requests.think_start, requests.sent)
    else:
        shares = _share_of_round(events)
    if events.target and thinking > _THINKS and (pace := _pace_of_a_backlog(events)):
        start, end = events.window
        shares *= min(pace * (end - start) / max(shares.sum(), 1), 1)
    return shares


def _pace_of_a_backlog(events: Events) -> float | None:
    """The replies a nanosecond that a target gave, if it still had a queue after the last request.

    Observers that think may send faster than it answers, for as long as their games last, and they
    see replies late. Only after their last request do they see each reply as it comes.
    """
    sent, received = events.requests.sent, np.sort(events.requests.received)
    drain_ns, (start, end) = received[-1] - sent.max(), events.window
    if drain_ns < _LONG_DRAIN * (end - start):
        return None
    # From reply to reply, so that batches count whole, and in two halves of the drain's middle.
    counts = np.searchsorted(received, sent.max() + drain_ns * np.array([0.25, 0.5, 0.75]), "right")
    times = received[counts - 1]
    if not (counts[0] and np.diff(counts).all()):
        return None
    halves = np.diff(counts) / np.diff(times)
    if halves.min() < _STEADY * halves.max():  # a tail of slow replies, and no queue
        return None
    overall = len(sent) / (received[-1] - sent.min())  # it has served at least this
    return float(max((counts[2] - counts[0]) / (times[2] - times[0]), overall))


def _answered_inside(events: Events) -> np.ndarray:
    return events.inside(events.requests.received).astype(np.float32)


def _busy_share(events: Events, began: np.ndarray, ended: np.ndarray, processes: int) -> float:
    start, end = events.window
    busy_ns = (ended.clip(start, end) - began.clip(start, end)).sum()
    return float(busy_ns / max((end - start) * processes, 1))


def _share_of_stage(events: Events, began: np.ndarray, ended: np.ndarray) -> np.ndarray:
    start, end = events.window
    shares = np.ones(len(began), np.float32)
    edge = np.flatnonzero((began < start) | (ended > end))
    inside = ended[edge].clip(start, end) - began[edge].clip(start, end)
    shares[edge] = inside / np.maximum(ended[edge] - began[edge], 1)
    return shares


def _share_of_flight(events: Events) -> np.ndarray:
    """In an open loop, or from a robot, a request is spread over its latency."""
    sent, received, (start, end) = events.requests.sent, events.requests.received, events.window
    shares = np.ones(len(sent), np.float32)
    edge = np.flatnonzero((sent < start) | (received > end))
    inside = received[edge].clip(start, end) - sent[edge].clip(start, end)
    # The last requests are answered sooner than usual, since the load is ending.
    usual = np.median((received - sent)[events.measured])
    least = np.where(received[edge] > end, usual, 0) + 1e-9
    shares[edge] = inside / np.maximum(received[edge] - sent[edge], least)
    return shares


def _share_of_round(events: Events) -> np.ndarray:
    """In any other closed loop, a request is spread over the median round of latency and thinking.

    The time until its game's next request is not always known, since the load stops first.
    """
    requests, measured, (start, end) = events.requests, events.measured, events.window
    is_first = requests.is_first_of_game()
    if is_first.all() and events.setup.emulated_workers:  # no whole round, but an even start
        return _answered_inside(events)
    usual = next(rows for rows in (measured & ~is_first, ~is_first, measured) if rows.any())
    round_ns = max(np.median((requests.received - requests.think_start)[usual]), 1)
    latency_ns = np.median((requests.received - requests.sent)[usual])
    # A round may outlast the warm-up. All games start together and a busy server answers them in
    # turn, so a game's first request is taken to be sent the usual latency before its reply.
    begins = np.where(is_first, requests.received - latency_ns, requests.sent)
    edge = np.flatnonzero((begins < start) | (begins > end - round_ns))
    inside = (begins[edge] + round_ns).clip(start, end) - begins[edge].clip(start, end)
    shares = np.ones(len(requests), np.float32)
    shares[edge] = inside / round_ns
    # A game that starts within the window's first round has no request that lies across the edge.
    # The time until it starts counts as that part of one.
    late_ns = np.minimum(requests.sent, begins)[is_first].clip(start, end) - start
    shares[is_first] += np.where(late_ns < round_ns, late_ns / round_ns, 0)
    return shares
