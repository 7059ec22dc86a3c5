"""How much each request counts towards the window's rate.

One that lies across an edge of the window counts in part. Otherwise workers in step would make n
requests in n - 1 rounds, and a slow model or slow workers would seem faster.
"""

import numpy as np

from bench.analysis.metrics.learner import ALWAYS_BUSY
from bench.analysis.read.events import Events

_LONG_DRAIN = 0.05  # of the window


def shares_inside(events: Events) -> np.ndarray:
    if not events.setup.prorates_requests or events.whole_steps or not events.measured.any():
        return _answered_inside(events)
    requests, batches, setup = events.requests, events.batches, events.setup
    if events.robots:
        return _share_of_flight(events)
    # A stage that never rests sets the rate, also while a queue still builds up before it.
    if _is_always_busy(events, batches.forward_start, batches.forward_end, len(events.agents)):
        of_batch = _share_of_stage(events, batches.forward_start, batches.forward_end)
        return np.nan_to_num(events.of_batch(of_batch)).astype(np.float32)
    if setup.rate:
        return _answered_inside(events) if setup.never_sent else _share_of_flight(events)
    thinks_about_games_in_turn = requests.game.any() and not setup.emulated_workers
    if not thinks_about_games_in_turn:
        return _share_of_round(events)
    observers = len(np.unique(requests.observer))
    if _is_always_busy(events, requests.think_start, requests.sent, observers):
        shares = _share_of_stage(events, requests.think_start, requests.sent)
        return _at_the_target_s_pace(events, shares) if events.target else shares
    return _share_of_round(events)


def _at_the_target_s_pace(events: Events, shares: np.ndarray) -> np.ndarray:
    """Busy observers may send faster than a target answers, for as long as their games last.

    Its queue then shows only at the end, when the replies go on for long after the last request.
    """
    sent, received, (start, end) = events.requests.sent, events.requests.received, events.window
    drain_ns = received.max() - sent.max()
    if drain_ns < _LONG_DRAIN * (end - start) or not shares.any():
        return shares
    # The first understates a target with a few slow replies, and the second one that is far away.
    last = received[received >= received.max() - drain_ns / 2]
    at_the_end = (last > last.min()).sum() / max(np.ptp(last), drain_ns / 4)
    overall = len(sent) / (received.max() - sent.min())
    return shares * np.float32(min(max(at_the_end, overall) * (end - start) / shares.sum(), 1))


def _answered_inside(events: Events) -> np.ndarray:
    return events.inside(events.requests.received).astype(np.float32)


def _is_always_busy(events: Events, began: np.ndarray, ended: np.ndarray, processes: int) -> bool:
    start, end = events.window
    busy_ns = (ended.clip(start, end) - began.clip(start, end)).sum()
    return bool(busy_ns > ALWAYS_BUSY * (end - start) * processes)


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
