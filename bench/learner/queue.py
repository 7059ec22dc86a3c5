"""Who may play, and when the learner has a batch. No clock and no I/O."""

import math
from collections.abc import Iterable

from bench.plan.settings import Point
from bench.store import tables


def rollout_of(point: Point) -> int:
    """The states that an observer hands over at a time: its share of a batch, in whole rounds."""
    one_round = point.in_flight * point.fewest_states
    return math.ceil((point.train_batch or 1) / point.observers / one_round) * one_round


class TrainingQueue:
    """There is room for one batch, and for `train_queue` more that wait.

    Observers get room a rollout at a time, and may hold a second rollout's, so that they need not
    wait for an answer between two. It is free again once the weights of that step are served. One
    that holds room through a whole step loses it, so that slow observers keep none from fast ones.

    When they take turns, each observer plays one rollout a turn, and a step trains on all of them.
    """

    def __init__(self, point: Point) -> None:
        assert point.train_batch
        self._rollout, self._takes_turns = rollout_of(point), point.takes_turns
        self._batch, self._room = point.train_batch, (1 + point.train_queue) * point.train_batch
        # For each observer, how many states it may have played in all, and how many it has.
        self.allowed, self._played = [0] * point.observers, [0] * point.observers
        self._without_room = [0] * point.observers  # of the states that it may still play
        self._unheard: set[int] = set()  # who has handed nothing over since the last release
        self._order = list(range(point.observers))  # who got room longest ago comes first
        self._waiting = self._in_training = 0  # states
        self.rollouts = tables.Log(tables.ROLLOUTS)

    def add(self, observer: int, played: int) -> None:
        """The observer has now played that many states in all."""
        states, self._played[observer] = played - self._played[observer], played
        self.rollouts.add(observer, states)
        self._unheard.discard(observer)
        self._waiting += states
        late = min(states, self._without_room[observer])
        self._without_room[observer] -= late
        self._room -= late + max(played - self.allowed[observer], 0)
        self.allowed[observer] = max(played, self.allowed[observer])

    def grant(self) -> set[int]:
        """Share out the free room. Returns the observers whose `allowed` has grown."""
        if self._takes_turns:
            is_over = not (self._waiting or self._in_training or any(map(self._held, self._order)))
            self.allowed = [allowed + self._rollout * is_over for allowed in self.allowed]
            return set(self._order) if is_over else set()
        is_idle = not self._in_training and self._waiting < self._batch
        if is_idle and self._room <= 0 and not all(map(self._held, self._order)):
            self._take_back_room(self._order)  # or one would be blocked while the learner idles
        granted = set()
        for most_held in (0, self._rollout):
            for observer in list(self._order):
                if self._room > 0 and self._held(observer) <= most_held:
                    self.allowed[observer] += self._rollout
                    self._room -= self._rollout
                    self._order.remove(observer)
                    self._order.append(observer)
                    granted.add(observer)
        return granted

    def next_batch(self) -> int:
        """The states of the next step, or 0 if it must wait."""
        if self._takes_turns:
            return 0 if any(map(self._held, self._order)) else self._waiting
        return self._batch if self._waiting >= self._batch else 0

    def take(self, states: int) -> None:
        self._waiting -= states
        self._in_training += states

    def release(self, states: int) -> None:
        """The weights of a step on those states are now served."""
        self._in_training -= states
        self._room += states
        self._take_back_room(self._unheard)
        self._unheard = {observer for observer in self._order if self._held(observer)}

    def _take_back_room(self, slow: Iterable[int]) -> None:
        """They still finish their rollouts, which take up room only once they are played."""
        for observer in slow:
            self._room += self._held(observer) - self._without_room[observer]
            self._without_room[observer] = self._held(observer)

    def _held(self, observer: int) -> int:
        return self.allowed[observer] - self._played[observer]
