"""The agent's end of `shm`."""

import bisect
import contextlib
import os
import socket
from collections.abc import Callable
from time import monotonic_ns
from typing import Any

import numpy as np

from bench.host.clock import Clock
from bench.host.semaphore import REORDERS_WRITES, Semaphore, memory_barrier
from bench.host.shared_file import SharedFile, memory_fd
from bench.wire.frames import DROPPED, broken_rule, text_frame
from bench.wire.shm_memory import (
    RECEIPT_FIELDS,
    SLOT_HEADER,
    Memory,
    agent_semaphore,
    raise_flags,
)
from bench.wire.slots import Slots, SlotTable
from bench.wire.socket_server import SocketServer, SocketWaiter, closed_by_client, invalid_request

_SOCKET_CHECK_NS = 50_000_000  # how often a busy agent looks for clients that came or died
_BRIEF_NS = 200_000
_LAST_POSTS = 2  # about as many as come while the agent reads the others' requests
_FEWEST_FOR_NUMPY = 64  # below this many requests, a plain loop is faster with cold caches


class ShmWaiter(SocketWaiter):
    """`games` is how many requests one post may stand for."""

    def __init__(self, clock: Clock, games: int = 1) -> None:
        super().__init__(clock)
        self.fd, self._games = memory_fd(), games
        self._semaphore = agent_semaphore(self.fd, is_new=True)
        self.on_hang_up: dict[int, Callable[[], None]] = {}  # by the sockets' descriptors
        self._check_at_ns, self._is_woken, self._last_wait_ns = 0, False, _BRIEF_NS
        self.may_yield = True

    def wait(self, timeout_ns: int, enough: int = 1) -> None:
        is_busy = not timeout_ns or self._await_posts(-(-enough // self._games), timeout_ns)
        self._is_woken = False
        self._semaphore.drain()  # whoever raises a flag that `take` does not see posts after this
        if not is_busy or self.clock() >= self._check_at_ns:
            self._check_sockets()

    def wake(self) -> None:
        self._is_woken = True
        self._semaphore.post()

    def close(self) -> None:
        super().close()
        os.close(self.fd)

    def _await_posts(self, posts: int, timeout_ns: int) -> bool:
        """Returns whether they came in time.

        Sleeping and waking for each of several posts is slow. So if the last wait was brief, this
        one begins by yielding the core instead, for as long as a brief wait takes. If most posts
        come by then, it returns, and the agent reads those requests while the rest are on the way.
        """
        semaphore, clock = self._semaphore, self.clock
        before_ns = yield_until_ns = clock()
        if posts > 1 and self._last_wait_ns < _BRIEF_NS and self.may_yield:
            yield_until_ns += min(timeout_ns, _BRIEF_NS)
        rest = _LAST_POSTS if posts > 2 * _LAST_POSTS else 0
        while posts > rest and clock() < yield_until_ns:
            if semaphore.take():
                os.sched_yield()
            else:
                posts -= 1
        if posts == rest:  # a later wait is for those
            posts = 0
        else:
            semaphore.set_deadline(max(before_ns + timeout_ns - clock(), 0))
            while posts and not (self._is_woken or semaphore.wait()):
                posts -= 1
        self._last_wait_ns = clock() - before_ns
        self.waited_ns += self._last_wait_ns
        return not posts

    def _check_sockets(self) -> None:
        events = self.epoll.poll(0)
        self._check_at_ns = 0 if events else self.clock() + _SOCKET_CHECK_NS
        for fd, _ in events:
            if on_hang_up := self.on_hang_up.get(fd):  # a client sends nothing, so this is its end
                on_hang_up()
            elif self.authenticator:
                self.authenticator.attend(fd)
                self.wake()  # a new client's next step will follow at once


class ShmServer(SocketServer):
    """A client can change its header at any time, so each field is read once and then checked."""

    waiter: ShmWaiter

    def __init__(self, waiter: ShmWaiter, slots: Slots) -> None:
        self._file = SharedFile.in_memory()
        self._memory = memory = Memory(self._file.fd, slots)
        super().__init__(waiter, SlotTable(slots, memory.states), [waiter.fd, self._file.fd])
        self._slots, self._clock, self._has_one_size = slots, waiter.clock, slots.has_one_size
        self._post_to: list[Any] = [None] * slots.observers
        self._replies, self._reply_stride = memory.replies.reshape(-1).data, slots.answer_bytes
        self._asked, self._answered = memory.asked.data, memory.answered.data
        self._columns = columns = {name: memory.headers[name] for name in SLOT_HEADER.names or ()}
        self._numbers, self._counts, self._sent_ns, self._answered_numbers, self._versions = (
            columns[name].data
            for name in ("number", "count", "sent_ns", "answered_number", "version")
        )
        self._receipts = [columns[name].data for name in RECEIPT_FIELDS]

    def take(self) -> list[int]:
        flags = self._asked.tobytes()
        if 1 not in flags:
            return []
        now_ns = monotonic_ns()
        ahead_ns = self._clock() - now_ns
        if REORDERS_WRITES:
            memory_barrier()
        slots = None
        if len(flags) >= _FEWEST_FOR_NUMPY and flags.count(1) >= _FEWEST_FOR_NUMPY:
            slots = self._take_many(flags, now_ns, ahead_ns)
        slots = slots or self._take(flags, now_ns, ahead_ns)
        if self.receipts is not None:
            self._read_receipts(slots)
        return slots

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        clock, games, post_to = self._clock, self._slots.games, self._post_to
        due, answered_numbers = self._due, self._answered_numbers
        stamps: list[int] = []
        if games == 1:  # the post alone says which slot is meant
            self._write(slots, replies)
            for slot in slots:
                stamps.append(clock())
                answered_numbers[slot] = -due[slot]
                post_to[slot]()
            for slot in slots:  # only now, so that no client waits for it
                due[slot] = 1 - due[slot]
            return stamps
        if len(slots) >= _FEWEST_FOR_NUMPY and len(replies) == len(slots) * self._reply_stride:
            self._write_many(slots, replies)
        else:
            self._write(slots, replies)
            for slot in slots:
                answered_numbers[slot] = number = -due[slot]
                due[slot] = number + 1
        if REORDERS_WRITES:
            memory_barrier()
        answered = self._answered
        while (start := len(stamps)) < len(slots):
            first = slots[start]
            end = bisect.bisect_left(slots, (first // games + 1) * games, start)
            stamps += [clock()] * (end - start)
            if end - start >= _FEWEST_FOR_NUMPY and slots[end - 1] - first == end - 1 - start:
                raise_flags(self._memory.answered, np.arange(first, first + end - start))
            else:
                for slot in slots[start:end]:
                    answered[slot] = 1
            post_to[first // games]()
        return stamps

    def vacate(self, index: int) -> None:
        """Also clears whatever the client was in the middle of."""
        self._read_receipts([index])
        memory, own = self._memory, self._slots.of(index)
        memory.asked[own] = memory.answered[own] = memory.headers[own] = 0
        super().vacate(index)

    def close(self) -> None:
        self._read_receipts(list(self.clients))
        super().close()
        self._file.close()

    def _read_receipts(self, slots: list[int]) -> None:
        numbers, sent_ns, received_ns, waited_us = self._receipts
        for slot in slots:
            self._note_receipt(
                slot, numbers[slot], sent_ns[slot], received_ns[slot], waited_us[slot]
            )

    def _take(self, flags: bytes, now_ns: int, ahead_ns: int) -> list[int]:
        """The flagged slots whose headers are valid, oldest first."""
        numbers, due, sent_ns, table = self._numbers, self._due, self._sent_ns, self.table
        count = most = self._slots.most_states
        slots, read_ns, has_one_size = [], table.read_ns, self._has_one_size
        asked, slot = self._asked, -1
        while (slot := flags.find(1, slot + 1)) >= 0:
            asked[slot] = 0
            number, at_ns = numbers[slot], sent_ns[slot]
            if not has_one_size:
                count = self._counts[slot]
            if number != due[slot] or not 0 < count <= most:
                self._drop(slot // self._slots.games, broken_rule(number, count, due[slot], most))
                continue
            due[slot], read_ns[slot] = -number, (at_ns if 0 < at_ns < now_ns else now_ns) + ahead_ns
            if not has_one_size:
                table.sizes[slot] = count
            slots.append(slot)
        slots.sort(key=read_ns.__getitem__)
        return slots

    def _take_many(self, flags: bytes, now_ns: int, ahead_ns: int) -> list[int] | None:
        """Like `_take`, but takes nothing unless all are valid."""
        found, rows, columns = (
            np.frombuffer(flags, bool).nonzero()[0],
            self.table.rows,
            self._columns,
        )
        due, sent_ns = self._due_array[found], columns["sent_ns"][found]
        order = sent_ns.argsort()
        is_valid = due.min() > 0 and columns["number"][found].tobytes() == due.tobytes()
        if not (is_valid and sent_ns[order[0]] > 0 and sent_ns[order[-1]] <= now_ns):
            return None
        if not self._has_one_size:
            counts = columns["count"][found]
            if counts.min() < 1 or counts.max() > self._slots.most_states:
                return None
            rows[found, 2] = counts
        self._memory.asked[found], self._due_array[found] = 0, -due
        rows[found, 1] = sent_ns + ahead_ns
        slots: list[int] = found[order].tolist()
        return slots

    def _write(self, slots: list[int], replies: memoryview) -> None:
        """Put the replies and their version into the slots. Their numbers must follow."""
        stride, first = self._reply_stride, slots[0]
        if len(replies) == (slots[-1] + 1 - first) * stride:  # full slots, side by side
            self._replies[first * stride : first * stride + len(replies)] = replies
        else:
            start, sizes, reply_bytes = 0, self.table.sizes, self._slots.reply_bytes
            for slot in slots:
                end = start + sizes[slot] * reply_bytes
                self._replies[slot * stride : slot * stride + end - start] = replies[start:end]
                start = end
        if version := self.version:
            for slot in slots:
                self._versions[slot] = version
        if REORDERS_WRITES:  # a server's client takes its number as the sign that all is there
            memory_barrier()

    def _write_many(self, slots: list[int], replies: memoryview) -> None:
        """Like `_write`, for many replies of the greatest length, and with their numbers."""
        is_range = slots[-1] + 1 - slots[0] == len(slots)
        which = (
            slice(slots[0], slots[-1] + 1) if is_range else np.fromiter(slots, np.intp, len(slots))
        )
        self._memory.replies[which] = np.ndarray(
            (len(slots), self._reply_stride), np.uint8, replies
        )
        if self.version:
            self._columns["version"][which] = self.version
        if REORDERS_WRITES:
            memory_barrier()
        self._columns["answered_number"][which] = numbers = -self._due_array[which]
        self._due_array[which] = numbers + 1

    def _drop(self, index: int, rule: str | None) -> None:
        """Tell the client why. It can still write to its slots, so it has them until it closes."""
        if sock := self.clients.get(index):
            self._columns["is_dropped"][self._slots.of(index)] = True
            self._tell(index, text_frame(DROPPED, str(invalid_request(rule))))
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_WR)

    def _tell(self, index: int, frame: bytes) -> None:
        """The socket has room, unless the client never reads it."""
        with contextlib.suppress(OSError):
            self.clients[index].send(frame)
        if post := self._post_to[index]:
            post()

    def _attach(self, sock: socket.socket, index: int) -> None:
        self._post_to[index] = Semaphore(self._memory.semaphores[index], is_new=True).post
        self.waiter.on_hang_up[sock.fileno()] = lambda: self._lose(index, closed_by_client())

    def _detach(self, fd: int) -> None:
        del self.waiter.on_hang_up[fd]
