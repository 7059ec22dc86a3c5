"""Decide when a batch closes, and which requests it takes. No clock and no I/O."""

from bench.serving.transports.protocol import Request
from bench.store.tables import CLOSE_REASONS

ALL_IN, FULL, DEADLINE = (CLOSE_REASONS.index(name) for name in ("all_in", "full", "deadline"))
IDLE_WAIT_NS = 20_000_000
# Below this, waking at every deadline of an empty batch would amount to spinning.
_SHORTEST_BLIND_WAIT_NS = 2_000_000


class Batcher:
    """A request holds from `smallest` to `largest` states; with `batch` False, it runs alone."""

    def __init__(
        self,
        *,
        slots: int,
        max_states: int,
        smallest: int,
        largest: int,
        max_wait_ns: int,
        batch: bool = True,
    ) -> None:
        self.max_wait_ns = max_wait_ns
        self._slots, self._most_requests = slots, slots if batch else 1
        self._most_states, self._largest = max_states, largest
        self._room = max_states - smallest  # with up to this many states, one more request may fit
        self._waiting: list[Request] = []
        self._states = 0

    def add(self, requests: list[Request]) -> None:
        self._waiting += requests
        for request in requests:
            self._states += request[2]

    def close(self, now_ns: int) -> tuple[list[Request], int] | None:
        """The oldest requests and the reason, or None to wait on."""
        waiting = self._waiting
        count = len(waiting)
        if not count:
            return None
        if count > self._most_requests or self._states > self._most_states:
            return self._take_what_fits(), FULL
        if count == self._slots:
            reason = ALL_IN
        elif count == self._most_requests or self._states > self._room:
            reason = FULL
        elif now_ns - waiting[0][3] >= self.max_wait_ns:
            reason = DEADLINE
        else:
            return None
        self._waiting, self._states = [], 0
        return waiting, reason

    def wait(self, now_ns: int) -> tuple[int, int]:
        """Returns how long to sleep, and how many new requests should wake us early."""
        waiting = self._waiting
        if waiting:
            timeout_ns = waiting[0][3] + self.max_wait_ns - now_ns
        elif self.max_wait_ns >= _SHORTEST_BLIND_WAIT_NS:
            timeout_ns = self.max_wait_ns  # whatever arrives meanwhile is not yet overdue
        else:
            return IDLE_WAIT_NS, 1
        to_fill = (self._room - self._states) // self._largest + 1
        enough = min(to_fill, self._most_requests - len(waiting))
        if enough < 1 or timeout_ns < 0:
            return 0, 1
        return min(timeout_ns, IDLE_WAIT_NS), enough

    def _take_what_fits(self) -> list[Request]:
        count = size = 0
        for request in self._waiting:
            if count == self._most_requests or size + request[2] > self._most_states:
                break
            count, size = count + 1, size + request[2]
        taken = self._waiting[:count]
        del self._waiting[:count]
        self._states -= size
        return taken
