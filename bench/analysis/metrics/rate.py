"""How much each request counts towards the window's rate.

One that lies across an edge of the window counts in part. Otherwise workers in step would make n
requests in n - 1 rounds, and a slow model or slow workers would seem faster.
"""

import numpy as np

from bench.analysis.read.events import Events, Requests

_ALWAYS_THINKING = 0.9  # of the observers' time


def shares_inside(events: Events) -> np.ndarray:
    if not events.setup.prorates_requests or events.whole_steps or not events.measured.any():
        return events.inside(events.requests.received).astype(np.float32)
    if events.setup.rate or events.robots:
        return _share_of_flight(events)
    if _games_wait_for_thinking(events):
        return _share_of_thinking(events)
    return _share_of_round(events)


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


def _games_wait_for_thinking(events: Events) -> bool:
    """Whether each observer thinks about one game after another, with hardly a pause."""
    requests, (start, end) = events.requests, events.window
    if events.setup.emulated_workers or not requests.game.any():
        return False
    thinking_ns = (requests.sent.clip(start, end) - requests.think_start.clip(start, end)).sum()
    return bool(thinking_ns > _ALWAYS_THINKING * (end - start) * len(np.unique(requests.observer)))


def _share_of_thinking(events: Events) -> np.ndarray:
    """A request is spread over its thinking, since a round of all games may outlast the run."""
    began, sent, (start, end) = events.requests.think_start, events.requests.sent, events.window
    shares = np.ones(len(sent), np.float32)
    edge = np.flatnonzero((began < start) | (sent > end))
    inside = sent[edge].clip(start, end) - began[edge].clip(start, end)
    shares[edge] = inside / np.maximum(sent[edge] - began[edge], 1)
    return shares


def _share_of_round(events: Events) -> np.ndarray:
    """In any other closed loop, a request is spread over the median round of latency and thinking.

    The time until its game's next request is not always known, since the load stops first.
    """
    requests, measured, (start, end) = events.requests, events.measured, events.window
    is_first = _is_first_of_game(requests)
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
    if is_first.all():  # then no whole round was seen
        return shares
    # Games that start in turn have no request that lies across the start. The wait stands for one.
    wait_ns = np.minimum(requests.sent, begins)[is_first].clip(start, end) - start
    shares[is_first] += np.where(wait_ns < round_ns, wait_ns / round_ns, 0)
    return shares


def _is_first_of_game(requests: Requests) -> np.ndarray:
    games = requests.observer.astype(np.int64) * (int(requests.game.max()) + 1) + requests.game
    is_first = np.zeros(len(requests), bool)
    is_first[np.unique(games, return_index=True)[1]] = True
    return is_first
