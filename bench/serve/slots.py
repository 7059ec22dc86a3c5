"""The web front's slots at the engine, of which it is a client like any other.

A connection gets the slots that it had last, since `--max_wait_ms auto` learns each slot's pace.
"""

import asyncio
import math
from time import monotonic, perf_counter_ns

from bench.client.connection import Connection
from bench.client.turns import Request
from bench.errors import BenchError, ModelError, RunFailed
from bench.serve.replies import Replies
from bench.wire.layout import Buffer

Slot = Connection
_ABANDONED_S = 10  # a slot that has been idle so long goes to a new connection
_SHARE_OF_ONE_REQUEST = 4  # the states of one request take at most a quarter of the slots


class Busy(RunFailed):
    """The server is at one of its limits, and the client may try again."""


class Slots:
    def __init__(self, slots: list[Slot]) -> None:
        """Twice as many requests as there are slots may be under way; the rest are refused."""
        self._count, self.under_way = len(slots), 0
        self._free, self._replies = asyncio.Semaphore(len(slots)), Replies()
        self._unused = slots[::-1]
        self._idle: dict[Slot, float] = {}  # and since when, the oldest first
        self._request_bytes = slots[0].codec.max_states * slots[0].codec.state_bytes

    async def ask(self, states: Buffer, own: list[Slot]) -> bytearray:
        """The replies. `own` has the slots of this connection's last request, and gets these."""
        if self.under_way >= 2 * self._count:
            raise Busy(f"the server has its limit of {self.under_way:,} requests under way")
        parts = math.ceil(len(states) / self._request_bytes)
        self.under_way += 1
        taken: list[Slot] = []
        try:
            most = min(parts, max(self._count // _SHARE_OF_ONE_REQUEST, 1))
            while len(taken) < most and not (taken and self._free.locked()):
                await self._free.acquire()
                taken.append(self._take(own))
            own[:] = taken
            return await self._exchange(states, taken)
        finally:
            self.under_way -= 1
            for slot in taken:
                self._idle[slot] = monotonic()
                self._free.release()

    def _take(self, own: list[Slot]) -> Slot:
        slot = next((each for each in own if each in self._idle), None)
        if slot is None and self._idle:
            oldest, since_s = next(iter(self._idle.items()))
            if not self._unused or monotonic() - since_s > _ABANDONED_S:
                slot = oldest
        if slot is None:
            return self._unused.pop()
        del self._idle[slot]
        return slot

    async def _exchange(self, states: Buffer, slots: list[Slot]) -> bytearray:
        """All slots send before any waits, so that their states can share a batch."""
        view, step, replies = memoryview(states), self._request_bytes, bytearray()
        for first in range(0, len(view), step * max(len(slots), 1)):
            starts = range(first, len(view), step)
            wave = [(s, Request(view[at : at + step], s.codec)) for s, at in zip(slots, starts)]
            while unanswered := [each for each in wave if not each[1].outcome]:
                awaited = []
                for slot, request in unanswered:
                    slot.send(request, perf_counter_ns())  # as far as that needs no waiting
                    while not (request.is_sent or request.outcome):
                        await asyncio.to_thread(slot.send, request, None)
                    if not request.outcome:
                        awaited.append(self._replies.awaiting(slot, request))
                for each in awaited:
                    await each
            for _, request in wave:
                if isinstance(request.outcome, BenchError):
                    raise _for_the_web(request.outcome)
                replies += request.outcome[0] if request.outcome else b""
        return replies


def _for_the_web(error: BenchError) -> BenchError:
    """The states were checked before, so what is not the model's fault is the server's."""
    return error if isinstance(error, ModelError) else Busy(str(error))
