"""Who may play, and when the learner has a batch. No clock and no I/O."""

import math

from bench.plan.settings import Point
from bench.store import tables


def rollout_of(point: Point) -> int:
    """The states that an observer hands over at a time: its share of a batch, in whole rounds."""
    one_round = point.in_flight * point.fewest_states
    return math.ceil((point.train_batch or 1) / point.observers / one_round) * one_round


class TrainingQueue:
    """There is room for one batch, and for `train_queue` more that wait.

    A step's states take up room until its weights are served. Observers get room a rollout at a
    time, so a faster one plays more. Each may hold a second rollout's room, and so need not wait
    for an answer between two.
    """

    def __init__(self, point: Point) -> None:
        assert point.train_batch
        self._batch, self._takes_turns = point.train_batch, point.takes_turns
        self._rollout, self._room = rollout_of(point), (1 + point.train_queue) * self._batch
        # For each observer, how many states it may have played in all, and how many it has.
        self.allowed, self._played = [0] * point.observers, [0] * point.observers
        self._order = list(range(point.observers))  # who got room longest ago comes first
        self._waiting = 0  # states
        self.rollouts = tables.Log(tables.ROLLOUTS)

    def add(self, observer: int, played: int) -> None:
        """The observer has now played that many states in all."""
        self.rollouts.add(observer, played - self._played[observer])
        self._waiting += played - self._played[observer]
        self._played[observer] = played
        if (overdrawn := played - self.allowed[observer]) > 0:
            self.allowed[observer] = played
            self._room -= overdrawn

    def grant(self) -> set[int]:
        """Share out the free room. Returns the observers whose `allowed` has grown."""
        granted = set()
        for most_held in (0,) if self._takes_turns else (0, self._rollout):
            for observer in list(self._order):
                if self._room > 0 and self._held(observer) <= most_held:
                    states = min(self._rollout, self._room)
                    self.allowed[observer] += states
                    self._room -= states
                    self._order.remove(observer)
                    self._order.append(observer)
                    granted.add(observer)
        return granted

    def next_batch(self) -> int:
        """The states of the next step, or 0 if it must wait.

        A turn is trained on whole, though its last requests may have made it larger than a batch.
        """
        if self._waiting < self._batch:
            return 0
        if not self._takes_turns:
            return self._batch
        return 0 if any(map(self._held, self._order)) else self._waiting

    def take(self, states: int) -> None:
        self._waiting -= states

    def release(self, states: int) -> None:
        """The weights of a step on those states are now served."""
        self._room += states

    def _held(self, observer: int) -> int:
        return self.allowed[observer] - self._played[observer]
