"""An observer's record of its requests, and which of them are measured. No clock and no I/O."""

from array import array
from collections.abc import Callable

import numpy as np

from bench.plan import limits
from bench.plan.settings import Point
from bench.store import tables

UNMEASURED = -1
_NEVER = 1 << 63
_PROFILE_REQUESTS, _PROFILE_NS = 100, 2_000_000_000


class RequestLog:
    """Calls `finish` once, when the last measured request has its reply.

    Its room is an equal share of the requests that a point may record. If the warm-up uses half of
    that, the window starts at once, and it calls `cut_warm_up`. With no room left it calls
    `cut_window`, and goes on logging until the load is stopped. Each is called at most once.
    """

    def __init__(
        self,
        point: Point,
        profile: bool,
        finish: Callable[[], None],
        cut_warm_up: Callable[[], None] = lambda: None,
        cut_window: Callable[[], None] = lambda: None,
    ) -> None:
        self._sends, self._receipts = tables.Log(tables.SENDS), tables.Log(tables.RECEIPTS)
        # What `resent` logged in bulk. Each entry is a receipt and a send.
        self._resent_games, self._resent_ns = array("q"), array("q")
        self._bulk_limit = self._bulk_counted = 0
        self._bulk_is_measured = False
        self.starts_episode = False  # whether the next request does
        self._steps, self._finish = point.steps, finish
        self._cut_warm_up, self._cut_window = cut_warm_up, cut_window
        self._from_ns = self._until_ns = self._duration_ns = _NEVER
        self._total, self._warmup_ns = point.episodes * point.steps, round(point.warmup_s * 1e9)
        if profile:
            # The profiler keeps every operator of every batch, so its pass is short.
            self._warmup_ns, self._duration_ns = 0, _PROFILE_NS
            self._total = min(self._total, _PROFILE_REQUESTS * point.in_flight)
        elif point.duration_s is not None:
            self._total, self._duration_ns = _NEVER, round(point.duration_s * 1e9)
        self._is_measured = [False] * point.in_flight
        self._measured = self._unanswered = self._before_window = 0
        self._is_open = True
        self._room = limits.RECORDED_REQUESTS // point.observers
        self._warmup_room = self._room // 2

    def begin(self, start_ns: int) -> None:
        """Nothing is measured before the warm-up that starts then."""
        self.measure_from(start_ns + self._warmup_ns)

    def measure_from(self, start_ns: int) -> None:
        """Start the window then, unless it starts earlier. Another thread may call this."""
        if start_ns < self._from_ns:
            self._until_ns = start_ns + self._duration_ns
            self._from_ns = start_ns

    @property
    def must_wait(self) -> bool:
        """Whether the warm-up's room is used up before `begin` was called."""
        return self._from_ns == _NEVER and self._before_window >= self._warmup_room

    def sent(self, game: int, think_start: int, due: int, sent: int) -> None:
        if self._is_open and sent < self._from_ns:
            self._before_window += 1
            if self._before_window >= self._warmup_room and self._from_ns != _NEVER:
                self.measure_from(sent)
                self._cut_warm_up()
        elif self._is_open:
            if sent >= self._until_ns and self._measured:
                self._close()
            else:
                self._measured += 1
                self._unanswered += 1
                self._is_measured[game] = True
                self.starts_episode = not self._measured % self._steps
                if self._measured == self._total:
                    self._close()
        self._sends.write(self._sends.pack(game, think_start, due, sent, UNMEASURED))
        self._room -= 1
        if not self._room:
            self._cut_window()

    def received(self, game: int, received: int) -> None:
        self._receipts.write(self._receipts.pack(game, received))
        if self._is_measured[game]:
            self._is_measured[game] = False
            self._unanswered -= 1
            if not (self._is_open or self._unanswered):
                self._finish()

    def resent(self, games: list[int], stamps: list[int]) -> None:
        """In a closed loop, each game took its reply and sent again, with no thinking between.

        Only a turn at the window's start or end needs a look at each request.
        """
        resent_ns = self._resent_ns
        alike_until_ns = self._until_ns if self._bulk_is_measured else self._from_ns
        if stamps[-1] < alike_until_ns and len(resent_ns) + len(games) < self._bulk_limit:
            self._resent_games.fromlist(games)
            resent_ns.fromlist(stamps)
            return
        self._count_bulk()
        for game, stamp in zip(games, stamps):
            self.received(game, stamp)
            self.sent(game, stamp, stamp, stamp)
        self._plan_bulk(stamps[-1])

    def end_bulk(self) -> None:
        """Call this after the last `resent`."""
        self._count_bulk()
        self._bulk_limit = 0

    def __len__(self) -> int:
        return len(self._sends) + len(self._receipts) + 2 * len(self._resent_ns)

    def tables(self) -> tables.Tables:
        sends = self._with_bulk(self._sends.table(), "sent")
        sends["episode"] = UNMEASURED
        window = slice(self._before_window, self._before_window + self._measured)
        sends["episode"][window] = np.arange(self._measured) // self._steps
        return {"sends": sends, "receipts": self._with_bulk(self._receipts.table(), "received")}

    def passed(self, now: int) -> None:
        """Time went by without a send, as it may in an open loop."""
        if self._is_open and now >= self._until_ns:
            self._close()

    def give_up(self) -> None:
        """End the window early, since the server answers no more."""
        if self._is_open:
            self._count_bulk()
            self._bulk_limit = 0
            self._close()

    def _with_bulk(self, singles: np.ndarray, stamp: str) -> np.ndarray:
        """Those rows and the ones that `resent` logged, in the order of that column."""
        games, stamps = np.asarray(self._resent_games), np.asarray(self._resent_ns)
        merged = np.empty(len(singles) + len(stamps), singles.dtype)
        is_single = np.zeros(len(merged), bool)
        is_single[np.searchsorted(stamps, singles[stamp]) + np.arange(len(singles))] = True
        for name in merged.dtype.names or ():
            merged[name][is_single] = singles[name]
            merged[name][~is_single] = games if name == "game" else stamps
        return merged

    def _plan_bulk(self, now_ns: int) -> None:
        """Find how many requests may be alike: all before the window, or all inside it."""
        self._bulk_is_measured = now_ns >= self._from_ns
        if not self._is_open:
            room = 0
        elif not self._bulk_is_measured:
            room = self._warmup_room - self._before_window
        elif self._unanswered == len(self._is_measured):
            room = min(self._room, self._total - self._measured)
        else:
            room = 0
        self._bulk_limit = len(self._resent_ns) + room

    def _count_bulk(self) -> None:
        count, self._bulk_counted = len(self._resent_ns) - self._bulk_counted, len(self._resent_ns)
        self._room -= count
        if self._bulk_is_measured:
            self._measured += count
        else:
            self._before_window += count

    def _close(self) -> None:
        self._is_open = self.starts_episode = False
        if not self._unanswered:
            self._finish()
