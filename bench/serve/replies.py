"""One thread that awaits the engine's replies to all of the web's requests.

An event loop cannot wait for a semaphore in shared memory, and a thread for each request would cost
more than all the rest of it. Replies come nearly in the order of their requests, so this thread
waits for the oldest, and wakes the loop once for a whole batch.
"""

import asyncio
import queue
import threading
from collections import deque
from time import perf_counter_ns
from typing import NamedTuple

from bench.client.connection import Connection
from bench.client.turns import Request

# How long it waits for the oldest before it looks at the others, at first and at most.
_FIRST_LOOK_NS, _RAREST_LOOK_NS = 1_000_000, 16_000_000


class _Awaited(NamedTuple):
    slot: Connection
    request: Request
    done: asyncio.Future[None]

    def has_ended(self, wait_ns: int = 0) -> bool:
        """Whether it has its outcome, or its connection was lost."""
        self.slot.receive(self.request, perf_counter_ns() + wait_ns)
        return bool(self.request.outcome) or not self.request.is_sent


class Replies:
    def __init__(self) -> None:
        self._loop, self._new = asyncio.get_running_loop(), queue.SimpleQueue[_Awaited]()
        threading.Thread(target=self._collect, daemon=True).start()

    def awaiting(self, slot: Connection, request: Request) -> asyncio.Future[None]:
        """Done once that request, which was sent, has ended. Until then, leave both alone."""
        done = self._loop.create_future()
        self._new.put(_Awaited(slot, request, done))
        return done

    def _collect(self) -> None:
        pending, wait_ns = deque[_Awaited](), _FIRST_LOOK_NS
        while not self._loop.is_closed():
            while not (pending and self._new.empty()):
                pending.append(self._new.get())
            ended = list[_Awaited]()
            while pending and pending[0].has_ended(0 if ended else wait_ns):
                ended.append(pending.popleft())
            if not ended:
                for each in [pending.popleft() for _ in range(len(pending))]:
                    (ended if each.has_ended() else pending).append(each)
            wait_ns = _FIRST_LOOK_NS if ended else min(2 * wait_ns, _RAREST_LOOK_NS)
            if ended and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(_finish, ended)


def _finish(ended: list[_Awaited]) -> None:
    for each in ended:
        if not each.done.cancelled():  # as when the server ends
            each.done.set_result(None)
