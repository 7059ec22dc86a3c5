"""The agent's end of `--transport tcp`: states inside frames on a socket, from any host."""

import bisect
import contextlib
import os
import select
import socket
from typing import Any

import numpy as np

from bench.errors import BenchError, PeerLost
from bench.host.clock import Clock
from bench.host.waiting import precise_waiter
from bench.wire import frames
from bench.wire.frames import HEADER, HEADER_DTYPE, LONGEST_READ, OK, BadFrame, FrameReader
from bench.wire.handshake import Listener, set_tcp_options
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable
from bench.wire.socket_server import SocketServer, closed_by_client, invalid_request

_MS_NS = 1_000_000
_pack = HEADER.pack


class _Connection:
    __slots__ = ("feed", "first_slot", "is_lost", "read_bytes", "sock", "unsent")

    def __init__(self, sock: socket.socket, reader: FrameReader, first_slot: int) -> None:
        self.sock, self.feed, self.first_slot = sock, reader.feed, first_slot
        # One byte more than can be there, so that a full read is rare and means "read again".
        self.read_bytes = min(reader.most_in_flight + 1, LONGEST_READ)
        self.unsent, self.is_lost = bytearray(), False


class TcpServer(SocketServer):
    """Never blocks on a peer, even one that sends half a frame or reads slowly."""

    def __init__(
        self, listener: Listener, slots: Slots, clock: Clock, timeout_s: float | None = None
    ) -> None:
        super().__init__(listener, SlotTable(slots))
        self._slots, self._clock, self._timeout_s = slots, clock, timeout_s
        self._connections: dict[int, _Connection] = {}  # by descriptor
        self._by_index: list[Any] = [None] * slots.observers
        self._most_events = slots.observers + 8
        self._wait_precisely = precise_waiter(self._epoll.fileno())
        self._wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wake_fd, select.EPOLLIN)

    def poll(self, timeout_ns: int, enough: int = 1) -> list[int]:
        """Reading cannot be put off, but returning to the loop for each request can."""
        clock, connections, read_ns = self._clock, self._connections, self.table.read_ns
        arrived: list[int] = []
        now_ns = clock()
        until_ns = now_ns + timeout_ns
        while True:
            if timeout_ns >= _MS_NS:
                # epoll rounds up to whole milliseconds; return early, and be asked for the rest.
                events = self._epoll.poll((timeout_ns // _MS_NS - 0.5) / 1000, self._most_events)
            else:
                if timeout_ns:
                    self._wait_precisely(timeout_ns)
                events = self._epoll.poll(0, self._most_events)
            if timeout_ns:
                self.waited_ns += clock() - now_ns
            for fd, event in events:
                connection = connections.get(fd)
                if connection is None:
                    self._attend(fd)
                    enough = 0
                    continue
                try:
                    if event & select.EPOLLOUT:
                        self._send_unsent(connection)
                    size = wanted = connection.read_bytes
                    while size == wanted:
                        data = connection.sock.recv(wanted)
                        at_ns, size, first = clock(), len(data), connection.first_slot
                        for game in connection.feed(data):
                            read_ns[first + game] = at_ns
                            arrived.append(first + game)
                    if not size:
                        self._disconnect(connection, closed_by_client())
                except BlockingIOError:
                    pass
                except OSError as error:
                    self._disconnect(connection, _lost_observer(error))
                except BadFrame as rule:
                    self._drop(connection, rule)
            if len(arrived) >= enough:
                return arrived
            now_ns = clock()
            timeout_ns = until_ns - now_ns
            if timeout_ns <= 0:
                return arrived

    def wake(self) -> None:
        os.eventfd_write(self._wake_fd, 1)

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

    def close(self) -> None:
        super().close()
        os.close(self._wake_fd)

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

    def _attend(self, fd: int) -> None:
        if fd == self._wake_fd:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(fd)
        else:
            self.acceptor.attend(fd)

    def _on_accept(self, sock: socket.socket, index: int) -> None:
        set_tcp_options(sock, self._timeout_s)
        table, own = self.table, self._slots.of(index)
        counts, due = table.rows[own, 2], self._due_array[own]
        reader = FrameReader(table.states[own], counts, due, self._slots.state_bytes)
        connection = _Connection(sock, reader, own.start)
        self._connections[sock.fileno()] = self._by_index[index] = connection
        super()._on_accept(sock, index)

    def _drop(self, connection: _Connection, rule: object) -> None:
        error = invalid_request(rule)
        if not connection.unsent:
            with contextlib.suppress(OSError):
                connection.sock.send(frames.failure_frame(str(error)))
        self._disconnect(connection, error)

    def _disconnect(self, connection: _Connection, error: BenchError) -> None:
        if not connection.is_lost:
            connection.is_lost, connection.unsent = True, bytearray()
            del self._connections[connection.sock.fileno()]
            self._lose(connection.first_slot // self._slots.games, error)

    def _send(self, connection: _Connection, message: Buffer) -> None:
        """What the socket cannot take now is sent when it can."""
        try:
            sent = 0 if connection.unsent else connection.sock.send(message)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._disconnect(connection, _lost_observer(error))
            return
        if sent < len(message):
            if not connection.unsent:
                self._epoll.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)
            connection.unsent += message[sent:]
            if len(connection.unsent) > self._slots.games * (
                HEADER.size + self._slots.answer_bytes
            ):
                self._drop(connection, "it was sent before the last reply was read")

    def _send_unsent(self, connection: _Connection) -> None:
        del connection.unsent[: connection.sock.send(connection.unsent)]
        if not connection.unsent:
            self._epoll.modify(connection.sock, select.EPOLLIN)


def _lost_observer(error: OSError) -> PeerLost:
    return PeerLost(f"lost an observer's connection: {error.strerror}")
