"""The agent's end of `--transport tcp`: states inside frames on a socket, from any host."""

import bisect
import contextlib
import os
import select
import socket
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.errors import BenchError, PeerLost
from bench.host.clock import Clock
from bench.host.waiting import precise_waiter
from bench.wire import frames
from bench.wire.frames import (
    HEADER,
    HEADER_DTYPE,
    LONGEST_READ,
    OK,
    RECEIPT_FRAME,
    BadFrame,
    FrameReader,
)
from bench.wire.handshake import LONGEST_TEXT, set_tcp_options
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable
from bench.wire.socket_server import SocketServer, SocketWaiter, closed_by_client, invalid_request

_MS_NS, _WRITABLE = 1_000_000, select.EPOLLOUT
_pack = HEADER.pack
_AWAY_NS = 300_000  # for a shorter time, the kernel's stamp is not worth its cost
_SO_TIMESTAMPNS, _TIMESPEC = 35, struct.Struct("ll")
_NOTE_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)


class _Connection:
    __slots__ = (
        "arrived",
        "feed",
        "first_slot",
        "read_bytes",
        "read_lone",
        "read_ns",
        "server",
        "sock",
        "unsent",
    )

    def __init__(
        self, sock: socket.socket, reader: FrameReader, server: "TcpServer", first_slot: int
    ) -> None:
        self.sock, self.feed, self.server, self.first_slot = sock, reader.feed, server, first_slot
        self.arrived, self.read_ns = server.arrived, server.table.read_ns
        # One byte more than can be there, so that a full read is rare and means "read again".
        self.read_bytes = min(reader.most_in_flight + RECEIPT_FRAME.size + 1, LONGEST_READ)
        self.unsent = bytearray()
        # The quickest way to read, for as long as the client sends one full frame at a time.
        self.read_lone: Callable[[], bytes | None] | None = None
        if server.table.slots.games == 1:
            self.read_lone = partial(reader.read_lone_frame, partial(os.readv, sock.fileno()))


class TcpWaiter(SocketWaiter):
    """Reading cannot be put off, so this reads while it waits."""

    def __init__(
        self, clock: Clock, timeout_s: float | None = None, stamps_arrivals: bool = False
    ) -> None:
        """With `stamps_arrivals`, the kernel stamps a request that lies unread during a batch."""
        super().__init__(clock)
        self.timeout_s, self.stamps_arrivals, self._read_ns = timeout_s, stamps_arrivals, 0
        self.connections: dict[int, _Connection] = {}  # by descriptor
        # For all reads but a lone frame's. A large `recv` may fault on fresh pages each time.
        self._inbox = memoryview(bytearray(LONGEST_READ))
        self._wait_precisely = precise_waiter(self.epoll.fileno())
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.epoll.register(self._wake_fd, select.EPOLLIN)

    def wait(self, timeout_ns: int, enough: int = 1) -> None:
        clock, connections, poll = self.clock, self.connections, self.epoll.poll
        now_ns, most_events, inbox = clock(), len(connections) + 8, self._inbox
        until_ns = now_ns + timeout_ns
        was_away = self.stamps_arrivals and now_ns - self._read_ns > _AWAY_NS
        while True:
            if timeout_ns >= _MS_NS:
                # epoll rounds up to whole milliseconds; return early, and be asked for the rest.
                events = poll((timeout_ns // _MS_NS - 0.5) / 1000, most_events)
            else:
                if timeout_ns:
                    self._wait_precisely(timeout_ns)
                events = poll(0, most_events)
            if timeout_ns:
                self.waited_ns += clock() - now_ns
            for fd, event in events:
                connection = connections.get(fd)
                if connection is None:
                    self._attend(fd)
                    enough = 0
                    continue
                try:
                    if event & _WRITABLE:
                        connection.server.send_unsent(connection)
                    first = connection.first_slot
                    data: bytes | memoryview = b""
                    if connection.read_lone and not was_away:
                        if (other := connection.read_lone()) is None:
                            connection.read_ns[first] = clock()
                            connection.arrived.append(first)
                            enough -= 1
                            continue
                        connection.read_lone, data, at_ns = None, other, clock()
                    size = wanted = connection.read_bytes
                    while size == wanted:
                        if not data:
                            if was_away:
                                size, at_ns = self._receive_stamped(connection.sock, wanted)
                            else:
                                size, at_ns = connection.sock.recv_into(inbox, wanted), clock()
                            data = inbox[:size]
                        for game in connection.feed(data):
                            connection.read_ns[first + game] = at_ns
                            connection.arrived.append(first + game)
                            enough -= 1
                        data = b""
                    if not size:
                        connection.server.lose(connection, closed_by_client())
                except BlockingIOError:
                    pass
                except OSError as error:
                    connection.server.lose(connection, _lost_observer(error))
                except BadFrame as rule:
                    connection.server.drop(connection, rule)
            now_ns = self._read_ns = clock()
            timeout_ns, was_away = until_ns - now_ns, False
            if enough <= 0 or timeout_ns <= 0:
                return

    def wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

    def close(self) -> None:
        super().close()
        for connection in self.connections.values():
            connection.sock.close()
        fd, self._wake_fd = self._wake_fd, -1
        os.close(fd)

    def _receive_stamped(self, sock: socket.socket, most: int) -> tuple[int, int]:
        """Read into the inbox. Returns how many bytes, and when they arrived."""
        size, notes, _, _ = sock.recvmsg_into([self._inbox[:most]], _NOTE_BYTES)
        # In this order, a stall between the two can only make the arrival later, and never early.
        wall_ns, now_ns, age_ns = time.time_ns(), self.clock(), 0
        for _, _, note in notes:  # the kernel's stamp is a time of day
            seconds, nanoseconds = _TIMESPEC.unpack(note)
            age_ns = max(wall_ns - seconds * 1_000_000_000 - nanoseconds, 0)
        return size, max(now_ns - age_ns, self._read_ns)

    def _attend(self, fd: int) -> None:
        if fd == self._wake_fd:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(fd)
        elif self.authenticator:
            self.authenticator.attend(fd)


class TcpServer(SocketServer):
    """Never blocks on a peer, even one that sends half a frame or reads slowly."""

    waiter: TcpWaiter

    def __init__(self, waiter: TcpWaiter, slots: Slots) -> None:
        super().__init__(waiter, SlotTable(slots))
        self._slots, self._clock = slots, waiter.clock
        self._by_index: list[Any] = [None] * slots.observers
        self.arrived: list[int] = []
        self._is_closed = False

    def take(self) -> list[int]:
        slots = self.arrived.copy()
        self.arrived.clear()
        return slots

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        """All of a client's replies go in one send."""
        clock, by_index, games = self._clock, self._by_index, self._slots.games
        stamps: list[int] = []
        if games == 1:  # what `_frames` would do; with cold caches, even a call counts
            sizes, due, version = self.table.sizes, self._due, self.version
            start, reply_bytes = 0, self._slots.reply_bytes
            for slot in slots:
                count, number = sizes[slot], -due[slot]
                end, due[slot] = start + count * reply_bytes, number + 1
                frame, start = _pack(0, count, number, version, OK) + replies[start:end], end
                stamps.append(clock())
                self._send(by_index[slot], frame)
            return stamps
        are_full = len(replies) == len(slots) * self._slots.answer_bytes
        is_table = are_full and len(slots) >= frames.FEWEST_FOR_NUMPY
        built: Any = self._full_frames(slots, replies) if is_table else self._frames(slots, replies)
        while (start := len(stamps)) < len(slots):
            index = slots[start] // games
            end = bisect.bisect_left(slots, (index + 1) * games, start)
            message = built[start:end].tobytes() if is_table else b"".join(built[start:end])
            stamps += [clock()] * (end - start)
            self._send(by_index[index], message)
        return stamps

    def lose(self, connection: _Connection, error: BenchError) -> None:
        connection.unsent = bytearray()
        self._lose(connection.first_slot // self._slots.games, error)

    def drop(self, connection: _Connection, rule: object) -> None:
        error = invalid_request(rule)
        if not connection.unsent:
            with contextlib.suppress(OSError):
                connection.sock.send(frames.text_frame(frames.DROPPED, str(error)))
        self.lose(connection, error)

    def send_unsent(self, connection: _Connection) -> None:
        del connection.unsent[: connection.sock.send(connection.unsent)]
        if connection.unsent:
            return
        self.waiter.epoll.modify(connection.sock, select.EPOLLIN)
        if self._is_closed:
            self._disconnect(connection.sock)

    def close(self) -> None:
        """A client that has yet to read a large reply keeps its connection for that."""
        self._is_closed = True
        for index, sock in self.clients.copy().items():
            if not (self._by_index[index] and self._by_index[index].unsent):
                self._disconnect(sock)

    def _frames(self, slots: list[int], replies: memoryview) -> list[bytes]:
        sizes, due, version = self.table.sizes, self._due, self.version
        games, reply_bytes = self._slots.games, self._slots.reply_bytes
        built, start = [], 0
        for slot in slots:
            count, number = sizes[slot], -due[slot]
            end, due[slot] = start + count * reply_bytes, number + 1
            built.append(_pack(slot % games, count, number, version, OK) + replies[start:end])
            start = end
        return built

    def _full_frames(self, slots: list[int], replies: memoryview) -> np.ndarray:
        """Like `_frames`, for many replies of the greatest length. Each row is a frame."""
        indexes, count, length = np.array(slots), len(slots), self._slots.answer_bytes
        rows = np.zeros((count, HEADER.size + length), np.uint8)
        rows[:, HEADER.size :] = np.ndarray((count, length), np.uint8, replies)
        headers = np.ndarray(count, HEADER_DTYPE, rows, strides=rows.strides[0])
        headers["number"] = numbers = -self._due_array[indexes]
        headers["game"], headers["count"] = indexes % self._slots.games, self._slots.most_states
        headers["version"], self._due_array[indexes] = self.version, numbers + 1
        return rows

    def _attach(self, sock: socket.socket, index: int) -> None:
        set_tcp_options(sock, self.waiter.timeout_s)
        sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, self.waiter.stamps_arrivals)
        table, own = self.table, self._slots.of(index)
        counts, due = table.rows[own, 2], self._due_array[own]
        reader = FrameReader(table.states[own], counts, due, self._slots.state_bytes)
        reader.on_receipt = partial(self._note_receipt, own.start)
        connection = _Connection(sock, reader, self, own.start)
        self.waiter.connections[sock.fileno()] = self._by_index[index] = connection

    def _detach(self, fd: int) -> None:
        del self.waiter.connections[fd]

    def _tell(self, index: int, frame: bytes) -> None:
        self._send(self._by_index[index], frame)

    def _send(self, connection: _Connection, message: Buffer) -> None:
        """What the socket cannot take now is sent when it can."""
        try:
            sent = 0 if connection.unsent else connection.sock.send(message)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self.lose(connection, _lost_observer(error))
            return
        if sent < len(message):
            if not connection.unsent:
                self.waiter.epoll.modify(connection.sock, select.EPOLLIN | _WRITABLE)
            connection.unsent += message[sent:]
            longest = HEADER.size + self._slots.answer_bytes + 2 * LONGEST_TEXT
            if len(connection.unsent) > self._slots.games * longest:
                self.drop(connection, "it was sent before the last reply was read")


def _lost_observer(error: OSError) -> PeerLost:
    return PeerLost(f"lost an observer's connection: {error.strerror}")
