"""How long a game thinks before each request, and how large that request is."""

import itertools
import time
from collections.abc import Iterator

import numpy as np

from bench.plan.settings import Point
from bench.store.headers import ThinkTimes

Turn = tuple[int, int]  # nanoseconds of thinking, and the states that are then sent
_PREEMPTED_NS = 20_000
_DECK = 256


def think(how: str, duration_ns: float) -> None:
    """Spinning counts CPU time, so on a full machine it takes longer, as real work does."""
    if how == "sleep":
        time.sleep(duration_ns / 1e9)
        return
    # Reading the thread's own CPU clock invites the scheduler in, which would put all of a crowded
    # host's waiting into the thinking. So count the wall clock's steps, without its jumps.
    last_ns = time.perf_counter_ns()
    while duration_ns > 0:
        now_ns = time.perf_counter_ns()
        if now_ns - last_ns < _PREEMPTED_NS:
            duration_ns -= now_ns - last_ns
        last_ns = now_ns


class Thinking:
    """The turns of one observer's games: all alike, or drawn from `recorded`."""

    def __init__(self, point: Point, recorded: ThinkTimes | None, rng: np.random.Generator) -> None:
        states = point.states_per_request
        times = recorded or ThinkTimes([point.think_ms * 1e3 * states], [states], [1])
        self._think_ns = np.rint(np.array(times.think_us) * 1e3).astype(np.int64)
        self._states, self._counts, self._rng = np.array(times.states), np.array(times.counts), rng
        self.turns: Iterator[Turn] = itertools.chain.from_iterable(self._decks())

    def first_turns(self, games: int) -> list[Turn]:
        """As if each game had been playing for long: it is somewhere inside a think.

        A long think takes up more of the time, so it is the likelier one to be in.
        """
        kinds = self._draw(games, self._counts * (self._think_ns + 1.0))
        left_ns = self._think_ns[kinds] * (self._rng.permutation(games) + self._rng.random())
        return list(zip((left_ns / games).astype(np.int64).tolist(), self._states[kinds].tolist()))

    def _decks(self) -> Iterator[Iterator[Turn]]:
        while True:
            kinds = self._draw(_DECK, self._counts)
            yield zip(self._think_ns[kinds].tolist(), self._states[kinds].tolist())

    def _draw(self, count: int, weights: np.ndarray) -> np.ndarray:
        """Evenly spaced and then shuffled, so that even a short run has its share of pauses."""
        positions = (self._rng.permutation(count) + self._rng.random()) / count
        ends = np.cumsum(weights)
        return np.searchsorted(ends, positions * ends[-1]).clip(max=len(ends) - 1)
