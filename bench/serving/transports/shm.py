"""`--transport shm`: states and replies in shared memory.

A sender writes a slot, raises that slot's flag, and posts the receiver's semaphore, which makes a
system call only if the receiver is asleep. A Unix socket hands over the memory, and afterwards only
shows that the peer is alive. The memory is anonymous, so it vanishes with the last process.
"""

import bisect
import math
import mmap
import os
import select
import socket
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np

from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.host.semaphore import REORDERS_WRITES, SEMAPHORE_BYTES, Semaphore, memory_barrier
from bench.host.waiting import readable
from bench.serving.layout import Buffer
from bench.serving.slots import FEWEST_FOR_NUMPY, Slots, SlotTable, row_views
from bench.serving.transports.admission import (
    Admission,
    Entrance,
    Refused,
    ask_for_place,
    lost_agent,
)

_SOCKET_CHECK_NS = 50_000_000  # how often a busy agent looks for observers that came or died
_AGENT_CHECK_NS = 200_000_000  # how often a waiting observer looks whether the agent died
_BRIEF_NS = 200_000


class _Memory:
    """One agent's shared memory. All observers' slots adjoin, so that a batch can run in place."""

    def __init__(self, fd: int, slots: Slots) -> None:
        parts: list[tuple[tuple[int, ...], type]] = [
            ((1 + slots.observers, SEMAPHORE_BYTES), np.uint8),
            ((slots.count,), np.bool_),
            ((slots.count,), np.bool_),
            ((slots.count,), np.int64),
            ((slots.count,), np.int64),
            ((slots.count,), np.int64),
            ((slots.count, slots.request_bytes), np.uint8),
            ((slots.count, slots.answer_bytes), np.uint8),
        ]
        starts = [0]
        for shape, dtype in parts:
            pages = -(-math.prod(shape) * np.dtype(dtype).itemsize // mmap.PAGESIZE)
            starts.append(starts[-1] + pages * mmap.PAGESIZE)
        os.ftruncate(fd, starts[-1])
        memory = mmap.mmap(fd, starts[-1])
        (
            self.semaphores,  # the agent's, then each observer's
            self.asked,  # a flag for each slot
            self.answered,
            self.arrived_ns,  # on the agent's monotonic clock
            self.sizes,
            self.versions,  # of the weights behind each reply
            self.states,
            self.replies,
        ) = (np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(parts, starts))


def _lower(flags: memoryview, seen: bytes) -> list[int]:
    """Lower the flags that are raised in `seen`, a copy of them, and return their indexes."""
    found, index = [], seen.find(1)
    while index >= 0:
        flags[index] = False
        found.append(index)
        index = seen.find(1, index + 1)
    return found


class ShmServer:
    def __init__(self, entrance: Entrance, slots: Slots, clock: Clock) -> None:
        self._slots, self._clock, self.waited_ns, self.version = slots, clock, 0, 0
        self._fd = os.memfd_create("actorbench")
        self._memory = memory = _Memory(self._fd, slots)
        self._bell, *others = (Semaphore(row, is_new=True) for row in memory.semaphores)
        self._post_to = [semaphore.post for semaphore in others]
        self._replies = memory.replies.reshape(-1).data
        self.table = SlotTable(slots, memory.states)
        self._asked, self._answered = memory.asked.data, memory.answered.data
        self._arrived_ns, self._sizes = memory.arrived_ns.data, memory.sizes.data
        self._versions, self._has_one_size = memory.versions.data, slots.has_one_size
        self.admission = Admission(entrance, slots.observers, self._welcome, [self._fd])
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
            _lower(self._asked, flags),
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


class ShmClient:
    def __init__(self, address: Any, observer: int, slots: Slots) -> None:
        self._sock = socket.socket(socket.AF_UNIX)
        try:
            self.place, fd, self._behind_ns = self._connect(address, observer)
        except BaseException:
            self.close()
            raise
        try:
            memory = _Memory(fd, slots)
        finally:
            os.close(fd)
        own = slice(self.place * slots.games, (self.place + 1) * slots.games)
        self._slots, self._has_one_size = slots, slots.has_one_size
        self._states, self._replies = row_views(memory.states[own]), row_views(memory.replies[own])
        self._asked, self._answered = memory.asked[own].data, memory.answered[own].data
        self._arrived_ns, self._sizes = memory.arrived_ns[own].data, memory.sizes[own].data
        self._versions = memory.versions[own].data
        self._bell = Semaphore(memory.semaphores[1 + self.place])
        self.flush: Callable[[], Any] = Semaphore(memory.semaphores[0]).post
        self._wait, self._has_one_game = self._bell.wait, slots.games == 1
        self._is_plain = slots.has_one_size and not REORDERS_WRITES

    def send(self, game: int, states: bytes) -> None:
        if self._has_one_size:
            self._states[game][:] = states
        else:
            self._states[game][: len(states)] = states
            self._sizes[game] = len(states) // self._slots.state_bytes
        self._arrived_ns[game] = monotonic_ns() + self._behind_ns
        if REORDERS_WRITES:
            memory_barrier()
        self._asked[game] = True

    def poll(self, timeout_ns: int | None) -> list[int]:
        if timeout_ns is not None:
            self._bell.set_deadline(timeout_ns)
        # Without a timeout, the last deadline serves until it has passed, which saves setting one.
        if self._wait():
            if readable([self._sock], 0):
                raise PeerLost("the agent closed its connection")
            self._bell.set_deadline(_AGENT_CHECK_NS)
            return []
        if self._has_one_game:
            return [0]
        flags = self._answered.tobytes()
        if REORDERS_WRITES:
            memory_barrier()
        return _lower(self._answered, flags)

    def reply(self, game: int) -> Buffer:
        if self._has_one_size:
            return self._replies[game]
        return self._replies[game][: self._sizes[game] * self._slots.reply_bytes]

    def exchange(self, states: bytes) -> tuple[Buffer, int]:
        """With one game: send, and wait. Returns the reply, and the version of its weights."""
        if self._is_plain:  # what `send` would do; with cold caches, even a call counts
            self._states[0][:] = states
            self._arrived_ns[0] = monotonic_ns() + self._behind_ns
            self._asked[0] = True
        else:
            self.send(0, states)
        self.flush()
        if self._wait():
            while not self.poll(None):
                pass
        return self._replies[0] if self._is_plain else self.reply(0), self._versions[0]

    def close(self) -> None:
        """Also drops every view of the memory, which a traceback that holds us would keep."""
        self._sock.close()
        self.__dict__ = {"_sock": self._sock}

    def _connect(self, address: Any, observer: int) -> tuple[int, int, int]:
        """Returns our place, the memory's descriptor, and how far our clock is behind the agent's.

        That is 0 unless the two processes are in different time namespaces.
        """
        where, token = address
        try:
            self._sock.settimeout(None)
            self._sock.connect(where)
            before_ns = monotonic_ns()
            place, agent_ns, fds = ask_for_place(self._sock, token, observer)
        except OSError as error:
            raise lost_agent(error) from error
        after_ns = monotonic_ns()
        if not fds:
            raise Refused("this process has too many open files to take the server's memory")
        return place, fds[0], 0 if before_ns <= agent_ns <= after_ns else agent_ns - after_ns
