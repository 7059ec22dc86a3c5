"""Decide when one model's batch closes, and which requests it takes. No clock and no I/O."""

from bench.engine.pace import Pace, Sender
from bench.store.tables import CLOSE_REASONS
from bench.wire.slots import SlotTable

# Why a batch closed. `ALL_IN` means that every request that it waited for has arrived.
ALL_IN, FULL, DEADLINE, CLIENT_LEFT = range(len(CLOSE_REASONS))
IDLE_WAIT_NS = 20_000_000
# With nothing queued, the loop sleeps for `max_wait_ns`, since no request can be overdue sooner.
# If that is shorter than this, the loop would all but spin, so the first request wakes it instead.
_SHORTEST_TIMED_SLEEP_NS = 2_000_000
# A client is silent if it sends nothing for this many waits, and for at least this long.
_SILENT_WAITS, _SHORTEST_SILENCE_NS = 3, 30_000_000
_SHRUNK_NS = 10_000_000_000  # how long batches stay smaller after one ran out of memory

# Its slots, how many states they hold, why it closed, and its model's number.
Batch = tuple[list[int], int, int, int]


class Batcher:
    """A slot holds one client's pending request, and a batch waits for the connected clients.

    To close a batch is to choose its requests. With `batch` False, each request runs alone.

    `not_before_ns` is when the device will need another batch. Until then only a batch that cannot
    grow is closed, since one that is closed early is a small one.

    With scheduled arrivals (an open loop), any free slot may ask next, so none counts as silent.
    """

    def __init__(
        self,
        table: SlotTable,
        *,
        max_states: int,
        max_wait_ns: int,
        batch: bool = True,
        model: int = 0,
        pace: Pace | None = None,
        is_open_loop: bool = False,
    ) -> None:
        slots = table.slots
        self.max_wait_ns, self.model, self._pace = max_wait_ns, model, pace
        self.waiting: list[int] = []  # oldest first
        self.batch_ns = 1  # what a batch has lately taken; known only with a `pace`
        self._last_batch_ns = 1
        self._read_ns, self._sizes = table.read_ns, table.sizes
        self._has_one_size = slots.has_one_size
        self._smallest, self._largest = slots.fewest_states, slots.most_states
        self._most_requests = slots.count if batch else 1
        self._usual_limit, self._shrunk_until_ns = max_states, 0
        self._set_limit(max_states)
        self._senders: dict[int, Sender] = {}  # for each slot that has joined
        self._awaited = 0  # slots that have joined, and are neither silent nor on the device
        self._on_device: list[list[int]] = []
        self._states, self._all_in_reason = 0, ALL_IN
        self._silent: set[int] = set()
        self._last_asked_ns: dict[int, int] = {}  # of each idle slot, as of the last check
        self._next_look_ns = 1 << 63 if is_open_loop else 0

    @property
    def oldest_ns(self) -> int:
        return self._read_ns[self.waiting[0]]

    def add(self, slots: list[int]) -> None:
        self.waiting += slots
        if self._has_one_size:
            self._states += len(slots) * self._largest
        else:
            self._states += sum(map(self._sizes.__getitem__, slots))
        if self._pace:
            self._pace.arrived(slots, self._senders, self._read_ns)
        elif self._silent and (returned := self._silent.intersection(slots)):
            self._silent -= returned
            self._awaited += len(returned)

    def can_grow(self) -> bool:
        count = len(self.waiting)
        return count < self._awaited and count < self._most_requests and self._states <= self._room

    def close(self, now_ns: int, not_before_ns: int = 0) -> Batch | None:
        """The oldest requests, which are the device's until `release`; or None, to wait on."""
        waiting, states = self.waiting, self._states
        count = len(waiting)
        if not count:
            return None
        if self._shrunk_until_ns and now_ns >= self._shrunk_until_ns:
            self._set_limit(self._usual_limit)
            self._shrunk_until_ns = 0
        if count > self._most_requests or states > self._most_states:
            count, states = self._what_fits()
            reason, self._all_in_reason = FULL, ALL_IN
        elif count == self._awaited:
            reason, self._all_in_reason = self._all_in_reason, ALL_IN
        elif count == self._most_requests or states > self._room:
            reason = FULL
        elif now_ns >= self._read_ns[waiting[0]] + self.max_wait_ns and now_ns >= not_before_ns:
            reason = DEADLINE
            if self.max_wait_ns and now_ns >= self._next_look_ns:
                self._look_for_silent(now_ns)
        else:
            return None
        taken = waiting[:count]
        del waiting[:count]
        self._states -= states
        self._awaited -= count
        self._on_device.append(taken)
        return taken, states, reason, self.model

    def release(self, slots: list[int], now_ns: int = 0, took_ns: int = 0) -> None:
        """These requests have been answered, so their slots can be filled again."""
        self._awaited += len(slots)
        del self._on_device[:1]
        if self._pace:
            # The shorter of the last two, since a batch may have been stalled.
            self.batch_ns, self._last_batch_ns = max(min(took_ns, self._last_batch_ns), 1), took_ns
            self._pace.answered(slots, self._senders, now_ns, self.batch_ns)

    def join(self, slot: int, sender: Sender | None = None) -> None:
        """The slot has a client, which a batch may wait for."""
        self._senders[slot] = sender or Sender()
        self._awaited += 1

    def leave(self, slot: int) -> Sender:
        """Its client is gone, and so is any request. The slot must not be on the device."""
        if slot in self._silent:
            self._silent.remove(slot)
        else:
            self._awaited -= 1
        if slot in self.waiting:
            self.waiting.remove(slot)
            self._states -= self._sizes[slot]
        elif self.waiting and len(self.waiting) == self._awaited:
            self._all_in_reason = CLIENT_LEFT
        self._last_asked_ns.pop(slot, None)
        sender = self._senders.pop(slot)
        if self._pace:
            self._pace.forget(sender)
        return sender

    def take_alone(self, slot: int, sender: Sender) -> Batch:
        """Register the client, and run its request alone."""
        self._senders[slot] = sender
        return [slot], self._sizes[slot], FULL, self.model

    def shrink(self, states: int, now_ns: int) -> None:
        """Keep batches to that many states for a while, since a larger one ran out of memory."""
        self._set_limit(max(states, self._largest))
        self._shrunk_until_ns = now_ns + _SHRUNK_NS

    def wait(self, now_ns: int, not_before_ns: int = 0) -> tuple[int, int]:
        """Returns how long to sleep, and how many new requests should wake us early."""
        waiting = self.waiting
        if waiting:
            timeout_ns = max(self._read_ns[waiting[0]] + self.max_wait_ns, not_before_ns) - now_ns
        elif self.max_wait_ns >= _SHORTEST_TIMED_SLEEP_NS or not_before_ns > now_ns:
            timeout_ns = max(self.max_wait_ns, not_before_ns - now_ns)
        else:
            return IDLE_WAIT_NS, 1
        enough = self.lacking()
        if waiting and (enough < 1 or timeout_ns < 0):
            return 0, 1
        return min(timeout_ns, IDLE_WAIT_NS), max(enough, 1)

    def lacking(self) -> int:
        """The fewest arrivals that could complete the batch."""
        to_fill = (self._room - self._states) // self._largest + 1
        return min(to_fill, min(self._most_requests, self._awaited) - len(self.waiting))

    def _set_limit(self, states: int) -> None:
        self._most_states = states
        self._room = states - self._smallest  # up to here, one more request may fit

    def _look_for_silent(self, now_ns: int) -> None:
        """Stop waiting for the slots that have sent nothing since the last check."""
        away = self._senders.keys() - self._silent.union(self.waiting, *self._on_device)
        before, self._last_asked_ns = (
            self._last_asked_ns,
            {slot: self._read_ns[slot] for slot in away},
        )
        silent = {slot for slot, _ in self._last_asked_ns.items() & before.items()}
        self._silent |= silent
        self._awaited -= len(silent)
        self._next_look_ns = now_ns + max(_SILENT_WAITS * self.max_wait_ns, _SHORTEST_SILENCE_NS)

    def _what_fits(self) -> tuple[int, int]:
        """How many of the oldest requests fit into a batch, and their states."""
        if self._has_one_size:
            count = min(self._most_requests, self._most_states // self._largest)
            return count, count * self._largest
        count = states = 0
        for slot in self.waiting:
            if count == self._most_requests or states + self._sizes[slot] > self._most_states:
                break
            count, states = count + 1, states + self._sizes[slot]
        return count, states
