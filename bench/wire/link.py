"""A server's client's end of `tcp` and `shm`: one slot, used inside the user's own calls.

There, a signal handler may raise after any call. So each step can be taken again without harm, and
all progress is kept in the `Request`. Where a result must not get lost, `list.extend(map(...))`
makes the call and stores its result in one step of the interpreter.
"""

import select
import socket
import weakref
from time import monotonic_ns, perf_counter_ns
from typing import Any

from bench.errors import BenchError, ModelError, PeerLost
from bench.host.semaphore import REORDERS_WRITES, Semaphore, memory_barrier
from bench.host.tracebacks import reraise_if_users
from bench.host.waiting import precise_waiter
from bench.store.tables import ALL_ALONG
from bench.wire import frames
from bench.wire.frames import HEADER, LONGEST_READ, OK, RECEIPT, RECEIPT_FRAME
from bench.wire.handshake import LONGEST_TEXT, Joined, lost_agent, set_tcp_options
from bench.wire.shm_client import AGENT_CHECK_NS
from bench.wire.shm_memory import RECEIPT_FIELDS, map_for_client
from bench.wire.slots import Slots

# A reply and the version of its weights, or why there is none.
Outcome = tuple[bytearray, int] | BenchError
_HEADER_BYTES, _unpack = HEADER.size, HEADER.unpack_from
_WITHOUT_WAITING = (int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL),)
# The kernel holds such data until more follows, 200 ms have passed or the process ends.
_WITH_THE_NEXT = _WITHOUT_WAITING[0] | int(socket.MSG_MORE)


class ModelRemoved(PeerLost):
    """The request that is under way has not run, and never will on this connection."""


class Request:
    """Some encoded states, and how far they have come."""

    outcome: Outcome | None = None
    link: object = None  # on which it was begun
    is_sent = is_flagged = was_awaited = False
    number = sent_ns = 0
    resumed_ns = 0  # when a call turned back to it, if for a while none waited for its reply
    frame: bytes
    written: list[int]  # bytes of the frame, by each call
    read: list[bytes]

    def __init__(self, states: Any) -> None:
        self.states = states

    def waited_us(self) -> int:
        """For how long its reply has been awaited without a break."""
        waited_us = (perf_counter_ns() - self.resumed_ns) // 1000
        return min(waited_us, ALL_ALONG) if self.resumed_ns else ALL_ALONG


class Link:
    """`send` and `receive` return at `deadline_ns` at the latest, on `perf_counter_ns`'s clock."""

    def __init__(self, sock: socket.socket, slots: Slots, is_recorded: bool) -> None:
        self._sock, self._is_recorded = sock, is_recorded
        self._on_drop = weakref.finalize(self, sock.close)  # unlike `__del__`, it can be cancelled
        self._on_drop.atexit = False  # the user's exit handlers and threads may still ask
        self._state_bytes, self._reply_bytes = slots.state_bytes, slots.reply_bytes
        self._wait_for_data = precise_waiter(sock.fileno())
        self._read_bytes = (
            min(_HEADER_BYTES + max(slots.answer_bytes, LONGEST_TEXT), LONGEST_READ),
        )
        self._last = 0, b""  # the last answered number, and what was read past its frame

    def send(self, request: Request, deadline_ns: int | None) -> None:
        raise NotImplementedError

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        raise NotImplementedError

    def has_ended(self) -> bool:
        """With no request under way: whether the agent has hung up, or is about to."""
        return self._wait_for_data(0)

    def close(self) -> None:
        """Also drops every view of shared memory, which a traceback that holds us would keep."""
        self._sock.close()
        self._on_drop.detach()
        self.__dict__ = {"_sock": self._sock}

    def _begin(self, request: Request) -> None:
        number, unread = self._last
        request.number, request.written, request.read = number + 1, [], [unread] if unread else []
        request.is_sent = request.is_flagged = False
        request.sent_ns = perf_counter_ns() if self._is_recorded else 0
        request.link = self

    def _read_frame(self, request: Request, deadline_ns: int | None) -> None:
        """Settle the request with the socket's next frame."""
        parts = request.read
        while True:
            if parts:
                if not parts[-1]:
                    raise PeerLost("the agent closed its connection")
                first = parts[0] if len(parts[0]) >= _HEADER_BYTES else b"".join(parts)
                if len(first) >= _HEADER_BYTES:
                    _, count, number, version, status = HEADER.unpack_from(first)
                    end = _HEADER_BYTES + (count if status else count * self._reply_bytes)
                    if len(first) >= end or sum(map(len, parts)) >= end:
                        break
            if deadline_ns is not None and not self._wait_for_data(_left_ns(deadline_ns)):
                return
            try:
                parts.extend(map(self._sock.recv, self._read_bytes))
            except OSError as error:
                raise lost_agent(error) from None
        data = first if len(first) >= end else b"".join(parts)
        payload = bytearray(memoryview(data)[_HEADER_BYTES:end])
        if status == frames.MODEL_REMOVED:
            raise ModelRemoved
        if status == frames.DROPPED:
            raise PeerLost(payload.decode(errors="replace"))
        if number != request.number:
            raise PeerLost(f"the agent answered request {number}, not {request.number}")
        self._last = number, data[end:]
        if self._is_recorded:
            self._send_receipt(request)
        request.outcome = (
            ModelError(payload.decode(errors="replace")) if status else (payload, version)
        )

    def _send_receipt(self, request: Request) -> None:
        raise NotImplementedError


class TcpLink(Link):
    def __init__(self, joined: Joined, slots: Slots, is_recorded: bool, timeout_s: float) -> None:
        super().__init__(joined.sock, slots, is_recorded)
        set_tcp_options(joined.sock, timeout_s)
        self._most_states = slots.most_states
        self._full_frame = _HEADER_BYTES + slots.answer_bytes
        self._first_read = (min(self._full_frame, LONGEST_READ),)

    def send(self, request: Request, deadline_ns: int | None) -> None:
        if request.link is not self:
            count = len(request.states) // self._state_bytes
            request.frame = HEADER.pack(0, count, self._last[0] + 1, 0, OK) + request.states
            self._begin(request)
        frame, written = request.frame, request.written
        while (done := sum(written) if written else 0) < len(frame):
            try:
                rest = memoryview(frame)[done:] if done else frame
                written.extend(map(self._sock.send, (rest,), _WITHOUT_WAITING))
                if written[-1] == len(frame):
                    break
            except OSError as error:
                reraise_if_users(error)
                if not isinstance(error, BlockingIOError):
                    break  # reading will tell why
                if not self._wait_for_room(deadline_ns):
                    return
        request.is_sent = True

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        parts = request.read
        if deadline_ns is None and not parts:  # nearly always, one read brings just a full reply
            try:
                parts.extend(map(self._sock.recv, self._first_read))
            except OSError as error:
                raise lost_agent(error) from None
            if len(frame := parts[0]) == self._full_frame and not self._is_recorded:
                _, count, number, version, status = _unpack(frame)
                if number == request.number and count == self._most_states and not status:
                    self._last = number, b""
                    request.outcome = bytearray(frame[_HEADER_BYTES:]), version
                    return
        self._read_frame(request, deadline_ns)

    def _wait_for_room(self, deadline_ns: int | None) -> bool:
        poller = select.poll()
        poller.register(self._sock, select.POLLOUT)
        return bool(poller.poll(deadline_ns and _left_ns(deadline_ns) / 1e6))

    def _send_receipt(self, request: Request) -> None:
        stamps = request.sent_ns, perf_counter_ns()
        try:
            receipt = RECEIPT_FRAME.pack(
                0, request.waited_us(), request.number, 0, RECEIPT, *stamps
            )
            self._sock.send(receipt, _WITH_THE_NEXT)
        except OSError as error:  # the reply is here all the same
            reraise_if_users(error)


class ShmLink(Link):
    def __init__(self, joined: Joined, slots: Slots, is_recorded: bool) -> None:
        super().__init__(joined.sock, slots, is_recorded)
        self._agent, memory = map_for_client(joined.fds, slots)
        index, self._behind_ns = joined.client_index, joined.behind_ns
        self._states, self._replies = memory.states[index].data, memory.replies[index].data
        self._asked, header = memory.asked[index:].data, memory.headers[index:]
        self._number, self._count, self._sent_ns, self._answered_number, self._version = (
            header[name].data
            for name in ("number", "count", "sent_ns", "answered_number", "version")
        )
        self._receipt = [header[name].data for name in RECEIPT_FIELDS]
        self._semaphore = Semaphore(memory.semaphores[index])
        self._post, self._wait = self._agent.post, self._semaphore.wait

    def send(self, request: Request, deadline_ns: int | None) -> None:
        if request.link is not self:
            self._begin(request)
        if not request.is_flagged:
            size = len(request.states)
            self._states[:size] = request.states
            self._count[0], self._number[0] = size // self._state_bytes, request.number
            self._sent_ns[0] = monotonic_ns() + self._behind_ns
            if REORDERS_WRITES:
                memory_barrier()
            self._asked[0] = request.is_flagged = True  # no signal is handled between two stores
        self._post()
        request.is_sent = True

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        if deadline_ns is not None:
            self._semaphore.set_deadline(min(_left_ns(deadline_ns), AGENT_CHECK_NS))
        # An interrupted call may have taken the post. Without a deadline, the last one serves until
        # it has passed, which saves setting one.
        if not (request.was_awaited and self._answered_number[0] == request.number):
            request.was_awaited = True
            self._wait()
        else:
            self._semaphore.drain()
        is_told = self._answered_number[0] != request.number and (
            request.read or self._wait_for_data(0)
        )
        # A reply comes before anything on the socket, so look for it last.
        if self._answered_number[0] == request.number:
            if REORDERS_WRITES:
                memory_barrier()
            size = len(request.states) // self._state_bytes * self._reply_bytes
            self._last = request.number, b"".join(request.read)
            if self._is_recorded:
                self._send_receipt(request)
            request.outcome = bytearray(self._replies[:size]), self._version[0]
        elif is_told:
            self._read_frame(request, deadline_ns)
        else:
            self._semaphore.set_deadline(AGENT_CHECK_NS)

    def _send_receipt(self, request: Request) -> None:
        number, sent_ns, received_ns, waited_us = self._receipt
        waited_us[0] = request.waited_us()
        sent_ns[0], received_ns[0] = request.sent_ns, perf_counter_ns()
        number[0] = request.number


def _left_ns(deadline_ns: int) -> int:
    return max(deadline_ns - perf_counter_ns(), 0)
