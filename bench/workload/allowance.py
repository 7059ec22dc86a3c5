"""An observer's side of a learner: it reports what it has played, and blocks when too far ahead."""

import math
from collections.abc import Callable

from bench.store import tables
from bench.wire.learner_link import PLAYED, LearnerLink

_LONGEST_WAIT_S = 0.02


class Allowance:
    """How many more states this observer may play. Its last request may overdraw that.

    `on_version` is called when it hears of newer weights.
    """

    def __init__(
        self,
        link: LearnerLink,
        rollout: int,
        takes_turns: bool,
        on_version: Callable[[], None] = lambda: None,
    ) -> None:
        self._link, self._on_version = link, on_version
        # A turn is reported whole, or the learner might start while a request is under way.
        self._report_every = math.inf if takes_turns else rollout
        self._taken = self._played = self._reported = self._version = 0
        self.blocked = tables.Log(tables.BLOCKED)

    def has_room(self) -> bool:
        if self._taken >= self._link.allowed:
            self._listen(0)
        return self._taken < self._link.allowed

    def wait(self) -> None:
        """Sleep until the learner says something, but not for long."""
        self._listen(_LONGEST_WAIT_S)

    def take(self, states: int) -> None:
        self._taken += states

    def played(self, states: int) -> None:
        """Those states, which were taken, have their replies."""
        self._played += states
        is_used_up = self._played == self._taken >= self._link.allowed
        if is_used_up or self._played - self._reported >= self._report_every:
            self._reported = self._played
            self._link.send(PLAYED, self._played)
            self._listen(0)

    def _listen(self, timeout_s: float) -> None:
        self._link.listen(timeout_s)
        if self._link.version > self._version:
            self._version = self._link.version
            self._on_version()
