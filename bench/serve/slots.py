"""The web front's slots at the engine, of which it is a client like any other.

A slot's calls block, so each request waits in a thread. A web connection gets the slots that it had
last, since `--max_wait_ms auto` learns each slot's pace.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import monotonic

from bench.client.connection import Connection
from bench.client.turns import Request
from bench.errors import BenchError, ModelError, RunFailed
from bench.wire.layout import Buffer

Slot = Connection
_ABANDONED_S = 10  # a slot that has been idle so long goes to a new connection
_SHARE_OF_ONE_REQUEST = 4  # the states of one request take at most a quarter of the slots


class Busy(RunFailed):
    """The server is at one of its limits, and the client may try again."""


class Slots:
    def __init__(self, open_slot: Callable[[], Slot], count: int) -> None:
        """As many requests again may wait for a slot."""
        self._open_slot, self._count = open_slot, count
        self._free, self._threads = asyncio.Semaphore(count), ThreadPoolExecutor(count)
        self._idle: dict[Slot, float] = {}  # and since when, the oldest first
        self._under_way = self.opened = 0
        codec = open_slot().codec
        self._request_bytes = codec.max_states * codec.state_bytes

    async def ask(self, states: Buffer, own: list[Slot]) -> bytearray:
        """The replies. `own` has the slots of this connection's last request, and gets these."""
        if self._under_way >= 2 * self._count:
            raise Busy(f"the server has its limit of {self._under_way:,} requests under way")
        parts = math.ceil(len(states) / self._request_bytes)
        self._under_way += 1
        taken: list[Slot] = []
        try:
            most = min(parts, max(self._count // _SHARE_OF_ONE_REQUEST, 1))
            while len(taken) < most and not (taken and self._free.locked()):
                await self._free.acquire()
                taken.append(self._take(own))
            own[:] = taken
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._threads, self._exchange, states, taken)
        finally:
            self._under_way -= 1
            for slot in taken:
                self._idle[slot] = monotonic()
                self._free.release()

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _take(self, own: list[Slot]) -> Slot:
        slot = next((each for each in own if each in self._idle), None)
        if slot is None and self._idle:
            oldest, since_s = next(iter(self._idle.items()))
            if self.opened == self._count or monotonic() - since_s > _ABANDONED_S:
                slot = oldest
        if slot is None:
            self.opened += 1
            return self._open_slot()
        del self._idle[slot]
        return slot

    def _exchange(self, states: Buffer, slots: list[Slot]) -> bytearray:
        """All slots send before any waits, so that their states can share a batch."""
        view, step, replies = memoryview(states), self._request_bytes, bytearray()
        for first in range(0, len(view), step * max(len(slots), 1)):
            starts = range(first, len(view), step)
            wave = [(s, Request(view[at : at + step], s.codec)) for s, at in zip(slots, starts)]
            for slot, request in wave:
                while not (request.is_sent or request.outcome):
                    slot.send(request, None)
            for slot, request in wave:
                while not request.outcome:
                    (slot.receive if request.is_sent else slot.send)(request, None)
            for _, request in wave:
                if isinstance(request.outcome, BenchError):
                    raise _for_the_web(request.outcome)
                replies += request.outcome[0] if request.outcome else b""
        return replies


def _for_the_web(error: BenchError) -> BenchError:
    """The states were checked before, so what is not the model's fault is the server's."""
    return error if isinstance(error, ModelError) else Busy(str(error))
