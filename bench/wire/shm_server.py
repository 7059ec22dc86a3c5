"""The agent's end of `shm`."""

import bisect
import os
import select
import socket
from time import monotonic_ns
from typing import Any

import numpy as np

from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.host.semaphore import REORDERS_WRITES, Semaphore, memory_barrier
from bench.wire.handshake import (
    Admission,
    Listener,
)
from bench.wire.shm_memory import Memory, lower_flags
from bench.wire.slots import FEWEST_FOR_NUMPY, Slots, SlotTable

_SOCKET_CHECK_NS = 50_000_000  # how often a busy agent looks for observers that came or died
_BRIEF_NS = 200_000


class ShmServer:
    def __init__(self, listener: Listener, slots: Slots, clock: Clock) -> None:
        self._slots, self._clock, self.waited_ns, self.version = slots, clock, 0, 0
        self._fd = os.memfd_create("actorbench")
        self._memory = memory = Memory(self._fd, slots)
        self._bell, *others = (Semaphore(row, is_new=True) for row in memory.semaphores)
        self._post_to = [semaphore.post for semaphore in others]
        self._replies = memory.replies.reshape(-1).data
        self.table = SlotTable(slots, memory.states)
        self._asked, self._answered = memory.asked.data, memory.answered.data
        self._arrived_ns, self._sizes = memory.arrived_ns.data, memory.sizes.data
        self._versions, self._has_one_size = memory.versions.data, slots.has_one_size
        self.admission = Admission(listener, slots.observers, self._welcome, [self._fd])
        self.address: Any = self.admission.address
        self._observers: dict[int, int] = {}  # by their sockets' descriptors
        self._check_at_ns, self._is_woken, self._last_wait_ns = 0, False, _BRIEF_NS
        self.may_yield = True

    def poll(self, timeout_ns: int, enough: int = 1) -> list[int]:
        bell, clock = self._bell, self._clock
        if timeout_ns:
            self._await_posts(-(-enough // self._slots.games), timeout_ns)
        # Whoever raises a flag that is not seen below will post after this.
        while not bell.take():
            pass
        flags, now_ns = self._asked.tobytes(), monotonic_ns()
        ahead_ns = clock() - now_ns
        if now_ns >= self._check_at_ns or (timeout_ns and 1 not in flags):
            self._check_sockets(now_ns)
        if REORDERS_WRITES:
            memory_barrier()
        if len(flags) >= FEWEST_FOR_NUMPY and flags.count(1) >= FEWEST_FOR_NUMPY:
            return self._take_many(flags, ahead_ns)
        slots, read_ns, arrived_ns = (
            lower_flags(self._asked, flags),
            self.table.read_ns,
            self._arrived_ns,
        )
        for slot in slots:
            read_ns[slot] = arrived_ns[slot] + ahead_ns
        if not self._has_one_size:
            for slot in slots:
                self.table.sizes[slot] = self._sizes[slot]
        slots.sort(key=read_ns.__getitem__)
        return slots

    def wake(self) -> None:
        self._is_woken = True
        self._bell.post()

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        self._copy_replies(slots, replies)
        if version := self.version:
            for slot in slots:
                self._versions[slot] = version
        clock, games, post_to = self._clock, self._slots.games, self._post_to
        stamps: list[int] = []
        if games == 1:  # the post alone says which slot is meant
            for slot in slots:
                stamps.append(clock())
                post_to[slot]()
            return stamps
        if REORDERS_WRITES:
            memory_barrier()
        answered = self._answered
        while (start := len(stamps)) < len(slots):
            observer = slots[start] // games
            end = bisect.bisect_left(slots, (observer + 1) * games, start)
            stamps += [clock()] * (end - start)
            for slot in slots[start:end]:
                answered[slot] = True
            post_to[observer]()
        return stamps

    def vacate(self, observer: int) -> None:
        """Clear whatever an observer that has left was in the middle of, and free its place."""
        memory, games = self._memory, self._slots.games
        own = slice(observer * games, (observer + 1) * games)
        memory.asked[own] = memory.answered[own] = False
        Semaphore(memory.semaphores[1 + observer], is_new=True)
        self.admission.vacate(observer)

    def watch_sockets(self) -> None:
        """For a thread of its own, so that `poll` notices at once who comes and who goes."""
        with select.epoll() as changes:
            changes.register(self.admission.epoll, select.EPOLLIN | select.EPOLLET)
            while changes.poll():
                self._check_at_ns = 0
                self.wake()

    def close(self) -> None:
        self.admission.close()
        os.close(self._fd)

    def _await_posts(self, posts: int, timeout_ns: int) -> None:
        """One post may stand for all of an observer's games.

        Sleeping and waking for each of several posts is slow. So if the last wait was brief, this
        one begins by yielding the core instead, for as long as a brief wait takes.
        """
        bell, clock = self._bell, self._clock
        before_ns = yield_until_ns = clock()
        if posts > 1 and self._last_wait_ns < _BRIEF_NS and self.may_yield:
            yield_until_ns += min(timeout_ns, _BRIEF_NS)
        while posts and clock() < yield_until_ns:
            if bell.take():
                os.sched_yield()
            else:
                posts -= 1
        if posts:
            bell.set_deadline(max(before_ns + timeout_ns - clock(), 0))
            while posts and not (self._is_woken or bell.wait()):
                posts -= 1
        self._is_woken, self._last_wait_ns = False, clock() - before_ns
        self.waited_ns += self._last_wait_ns

    def _take_many(self, flags: bytes, ahead_ns: int) -> list[int]:
        memory, rows = self._memory, self.table.rows
        found = np.frombuffer(flags, bool).nonzero()[0]
        memory.asked[found] = False
        arrived_ns = memory.arrived_ns[found]
        rows[found, 1] = arrived_ns + ahead_ns
        if not self._has_one_size:
            rows[found, 2] = memory.sizes[found]
        slots: list[int] = found[arrived_ns.argsort()].tolist()
        return slots

    def _copy_replies(self, slots: list[int], replies: memoryview) -> None:
        stride, first = self._slots.answer_bytes, slots[0]
        if len(replies) == (slots[-1] + 1 - first) * stride:  # full slots, side by side
            self._replies[first * stride : first * stride + len(replies)] = replies
        elif len(slots) >= FEWEST_FOR_NUMPY and len(replies) == len(slots) * stride:
            self._memory.replies[slots] = np.ndarray((len(slots), stride), np.uint8, replies)
        else:
            start, sizes, reply_bytes = 0, self.table.sizes, self._slots.reply_bytes
            for slot in slots:
                length = sizes[slot] * reply_bytes
                self._replies[slot * stride : slot * stride + length] = replies[
                    start : start + length
                ]
                start += length

    def _check_sockets(self, now_ns: int) -> None:
        self._check_at_ns = now_ns + _SOCKET_CHECK_NS
        events = self.admission.epoll.poll(0)
        for fd, _ in events:
            if fd in self._observers:  # it sends nothing, so this is its end
                error = PeerLost("an observer closed its connection")
                self.admission.lose(self._observers.pop(fd), error)
            else:
                self.admission.meet(fd)
        if events:
            self._check_at_ns = now_ns
            self.wake()  # the newcomer's next step will follow at once

    def _welcome(self, sock: socket.socket, observer: int) -> None:
        self._observers[sock.fileno()] = observer
