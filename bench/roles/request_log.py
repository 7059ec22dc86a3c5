"""An observer's record of its requests, and which of them are measured. No clock and no I/O."""

from collections.abc import Callable

from bench.errors import BadInput
from bench.plan import limits
from bench.plan.settings import Point
from bench.store import tables

UNMEASURED = -1
_NEVER = 1 << 63
_PROFILE_REQUESTS, _PROFILE_NS = 100, 2_000_000_000


class RequestLog:
    """Calls `finish` once, when the last measured request has its reply."""

    def __init__(self, point: Point, profile: bool, finish: Callable[[], None]) -> None:
        self.sends, self.receipts = tables.Log(tables.SENDS), tables.Log(tables.RECEIPTS)
        self.starts_episode = False  # whether the next request does
        self._steps, self._finish = point.steps, finish
        self._from_ns = self._until_ns = self._duration_ns = _NEVER
        self._total, self._warmup_ns = point.episodes * point.steps, round(point.warmup_s * 1e9)
        if profile:
            # The profiler keeps every operator of every batch, so its pass is short.
            self._warmup_ns, self._duration_ns = 0, _PROFILE_NS
            self._total = min(self._total, _PROFILE_REQUESTS * point.in_flight)
        elif point.duration_s is not None:
            self._total, self._duration_ns = _NEVER, round(point.duration_s * 1e9)
        self._is_measured = [False] * point.in_flight
        self._measured = self._unanswered = 0
        self._is_open = True
        self._room = limits.REQUESTS * 2 // point.observers

    def begin(self, start_ns: int) -> None:
        """Nothing is measured before the warm-up that starts then."""
        self._until_ns = start_ns + self._warmup_ns + self._duration_ns
        self._from_ns = start_ns + self._warmup_ns

    def sent(self, game: int, think_start: int, due: int, sent: int) -> None:
        episode = UNMEASURED
        if self._is_open and sent >= self._from_ns:
            if sent >= self._until_ns and self._measured:
                self._close()
            else:
                episode = self._measured // self._steps
                self._measured += 1
                self._unanswered += 1
                self._is_measured[game] = True
                self.starts_episode = not self._measured % self._steps
                if self._measured == self._total:
                    self._close()
        self.sends.write(self.sends.pack(game, think_start, due, sent, episode))
        self._room -= 1
        if self._room < 0:
            raise BadInput(
                f"the point passed the limit of {limits.REQUESTS * 2:,} recorded requests; "
                "measure for less time, and use --repeats"
            )

    def received(self, game: int, received: int) -> None:
        self.receipts.write(self.receipts.pack(game, received))
        if self._is_measured[game]:
            self._is_measured[game] = False
            self._unanswered -= 1
            if not (self._is_open or self._unanswered):
                self._finish()

    def passed(self, now: int) -> None:
        """Time went by without a send, as it may in an open loop."""
        if self._is_open and now >= self._until_ns:
            self._close()

    def _close(self) -> None:
        self._is_open = self.starts_episode = False
        if not self._unanswered:
            self._finish()
