"""When a robot asks for actions, and what a reply leaves in its queue. No clock and no I/O.

At each tick a robot takes an action from its queue; with none there, the tick is starved. Then, if
it has `refill` or fewer left and no request under way, it sends one. The reply replaces the queue,
less the actions that the robot took meanwhile. So a robot needs a timer only for its next request.
"""

import math
from typing import NamedTuple


def useful_refills(chunk: int) -> list[int]:
    """Those worth trying, the largest first."""
    shares = (0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05, 0)
    return list(dict.fromkeys(math.floor(chunk * share) for share in shares))


class Chunk(NamedTuple):
    """A reply, as it lies in the queue."""

    first_tick_ns: int  # that takes one of its actions
    actions: int
    starved: int  # the ticks without an action while it was awaited


class Robot:
    def __init__(self, control_hz: float, chunk: int, refill: int, start_ns: int) -> None:
        self._tick_ns, self._chunk, self._refill = 1e9 / control_hz, chunk, refill
        self._start_ns = self.due_ns = start_ns  # when its next request is to be sent
        self._tick = self._left = 0  # the number of that tick, and the actions that it leaves

    def answered(self, at_ns: int) -> Chunk:
        first = self._first_tick_from(at_ns)
        missed = first - self._tick - 1
        taken = min(missed, self._left)
        actions = self._chunk - taken
        until_refill = max(actions - self._refill, 1)
        self._ask_at(first + until_refill - 1, actions - until_refill)
        return Chunk(self._time_of(first), actions, missed - taken)

    def failed(self, at_ns: int) -> None:
        """It plays on from its queue, and asks again at the next tick."""
        first = self._first_tick_from(at_ns)
        self._ask_at(first, max(self._left - (first - self._tick), 0))

    def _first_tick_from(self, at_ns: int) -> int:
        return max(math.ceil((at_ns - self._start_ns - 0.5) / self._tick_ns), self._tick + 1)

    def _time_of(self, tick: int) -> int:
        return self._start_ns + round(tick * self._tick_ns)

    def _ask_at(self, tick: int, left: int) -> None:
        self._tick, self._left, self.due_ns = tick, left, self._time_of(tick)
