"""Decide when a batch closes, and which requests it takes. No clock and no I/O."""

from bench.store.tables import CLOSE_REASONS
from bench.wire.slots import SlotTable

ALL_IN, FULL, DEADLINE, CLIENT_LEFT = range(len(CLOSE_REASONS))
IDLE_WAIT_NS = 20_000_000
# An empty batch can sleep for `max_wait_ns` without being woken by its first request, which cannot
# be overdue before then. For a wait shorter than this, so many wake-ups would amount to spinning.
_SHORTEST_BLIND_WAIT_NS = 2_000_000

Batch = tuple[list[int], int, int]  # its slots, how many states they hold, and why it closed


class Batcher:
    """With `batch` False, each request runs alone.

    `not_before_ns` is when the device will need another batch. Until then only a batch that cannot
    grow is closed, since one that is closed early is a small one.

    `joined` is how many slots have a client at first, if not all do.
    """

    def __init__(
        self,
        table: SlotTable,
        *,
        max_states: int,
        max_wait_ns: int,
        batch: bool = True,
        joined: int | None = None,
    ) -> None:
        slots = table.slots
        self.max_wait_ns = max_wait_ns
        self._read_ns, self._sizes, self._has_one_size = (
            table.read_ns,
            table.sizes,
            slots.has_one_size,
        )
        self._most_requests = slots.count if batch else 1
        self._most_states, self._largest = max_states, slots.most_states
        self._room = max_states - slots.fewest_states  # up to here, one more request may fit
        self._off_device = slots.count if joined is None else joined
        self._waiting: list[int] = []  # oldest first
        self._states, self._all_in_reason = 0, ALL_IN

    def add(self, slots: list[int]) -> None:
        self._waiting += slots
        if self._has_one_size:
            self._states += len(slots) * self._largest
        else:
            self._states += sum(map(self._sizes.__getitem__, slots))

    def close(self, now_ns: int, not_before_ns: int = 0) -> Batch | None:
        """The oldest requests, which are the device's until `release`; or None, to wait on."""
        waiting, states = self._waiting, self._states
        count = len(waiting)
        if not count:
            return None
        if count > self._most_requests or states > self._most_states:
            count, states = self._what_fits()
            reason, self._all_in_reason = FULL, ALL_IN
        elif count == self._off_device:
            reason, self._all_in_reason = self._all_in_reason, ALL_IN
        elif count == self._most_requests or states > self._room:
            reason = FULL
        elif now_ns >= self._read_ns[waiting[0]] + self.max_wait_ns and now_ns >= not_before_ns:
            reason = DEADLINE
        else:
            return None
        taken = waiting[:count]
        del waiting[:count]
        self._states -= states
        self._off_device -= count
        return taken, states, reason

    def release(self, requests: int) -> None:
        """That many requests have been answered, so their slots can be filled again."""
        self._off_device += requests

    def join(self, slots: int = 1) -> None:
        """That many more slots have a client, which a batch may wait for."""
        self._off_device += slots

    def leave(self, slot: int) -> None:
        """Its client is gone, and so is any request. The slot must not be on the device."""
        self._off_device -= 1
        if slot in self._waiting:
            self._waiting.remove(slot)
            self._states -= self._sizes[slot]
        elif self._waiting and len(self._waiting) == self._off_device:
            self._all_in_reason = CLIENT_LEFT

    def wait(self, now_ns: int, not_before_ns: int = 0) -> tuple[int, int]:
        """Returns how long to sleep, and how many new requests should wake us early."""
        waiting = self._waiting
        if waiting:
            timeout_ns = max(self._read_ns[waiting[0]] + self.max_wait_ns, not_before_ns) - now_ns
        elif self.max_wait_ns >= _SHORTEST_BLIND_WAIT_NS or not_before_ns > now_ns:
            timeout_ns = max(self.max_wait_ns, not_before_ns - now_ns)
        else:
            return IDLE_WAIT_NS, 1
        to_fill = (self._room - self._states) // self._largest + 1
        enough = min(to_fill, min(self._most_requests, self._off_device) - len(waiting))
        if waiting and (enough < 1 or timeout_ns < 0):
            return 0, 1
        return min(timeout_ns, IDLE_WAIT_NS), max(enough, 1)

    def _what_fits(self) -> tuple[int, int]:
        """How many of the oldest requests fit into a batch, and their states."""
        if self._has_one_size:
            count = min(self._most_requests, self._most_states // self._largest)
            return count, count * self._largest
        count = states = 0
        for slot in self._waiting:
            if count == self._most_requests or states + self._sizes[slot] > self._most_states:
                break
            count, states = count + 1, states + self._sizes[slot]
        return count, states
