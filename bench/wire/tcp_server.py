"""The agent's end of `--transport tcp`: states inside frames on a socket, from any host."""

import bisect
import contextlib
import os
import select
import socket
from collections import defaultdict
from typing import Any

from bench.errors import BenchError, PeerLost, RunFailed
from bench.host.clock import Clock
from bench.host.waiting import precise_waiter
from bench.wire.frames import HEADER, BadFrame, FrameReader
from bench.wire.handshake import Admission, Listener
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable
from bench.wire.tcp_socket import LONGEST_READ, set_options

_MS_NS = 1_000_000
_pack = HEADER.pack


class _Connection:
    __slots__ = ("feed", "first_slot", "is_lost", "read_bytes", "sock", "unsent")

    def __init__(self, sock: socket.socket, reader: FrameReader, first_slot: int) -> None:
        self.sock, self.feed, self.first_slot = sock, reader.feed, first_slot
        # One byte more than can be there, so that a full read is rare and means "read again".
        self.read_bytes = min(reader.most_in_flight + 1, LONGEST_READ)
        self.unsent, self.is_lost = bytearray(), False


class TcpServer:
    """Never blocks on a peer: not on a stranger, half a frame, or one that reads slowly."""

    def __init__(
        self, listener: Listener, slots: Slots, clock: Clock, timeout_s: float = 0
    ) -> None:
        self.table, self.waited_ns, self.may_yield = SlotTable(slots), 0, False
        self._slots, self._clock, self._timeout_s, self.version = slots, clock, timeout_s, 0
        self.admission = Admission(listener, slots.observers, self._welcome)
        self.address: Any = self.admission.address
        self._connections: dict[int, _Connection] = {}  # by descriptor
        self._by_observer: list[Any] = [None] * slots.observers
        self._epoll, self._most_events = self.admission.epoll, slots.observers + 8
        self._wait_precisely = precise_waiter(self._epoll.fileno())
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._bell, select.EPOLLIN)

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
                        self._lose(connection, PeerLost("an observer closed its connection"))
                except BlockingIOError:
                    pass
                except OSError as error:
                    self._lose(connection, _lost_observer(error))
                except BadFrame as bad:
                    self._lose(connection, RunFailed(f"an observer sent a damaged request: {bad}"))
            if len(arrived) >= enough:
                return arrived
            now_ns = clock()
            timeout_ns = until_ns - now_ns
            if timeout_ns <= 0:
                return arrived

    def wake(self) -> None:
        os.eventfd_write(self._bell, 1)

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        """All of an observer's replies go in one send."""
        clock, sizes, by_observer = self._clock, self.table.sizes, self._by_observer
        games, reply_bytes = self._slots.games, self._slots.reply_bytes
        stamps: list[int] = []
        start = 0
        if games == 1:
            version = self.version
            for slot in slots:
                end = start + sizes[slot] * reply_bytes
                frame, start = _pack(version, end - start) + replies[start:end], end
                stamps.append(clock())
                self._send(by_observer[slot], frame)
            return stamps
        messages: dict[int, bytearray] = defaultdict(bytearray)
        for slot in slots:
            end = start + sizes[slot] * reply_bytes
            messages[slot // games] += _pack(slot % games, end - start) + replies[start:end]
            start = end
        for observer, frames in messages.items():
            stamps += [clock()] * (bisect.bisect_left(slots, (observer + 1) * games) - len(stamps))
            self._send(by_observer[observer], frames)
        return stamps

    def vacate(self, observer: int) -> None:
        self._by_observer[observer] = None
        self.admission.vacate(observer)

    def close(self) -> None:
        self.admission.close()
        os.close(self._bell)

    def _attend(self, fd: int) -> None:
        if fd == self._bell:
            with contextlib.suppress(BlockingIOError):
                os.eventfd_read(fd)
        else:
            self.admission.meet(fd)

    def _lose(self, connection: _Connection, error: BenchError) -> None:
        if not connection.is_lost:
            connection.is_lost = True
            del self._connections[connection.sock.fileno()]
            self.admission.lose(connection.first_slot // self._slots.games, error)

    def _welcome(self, sock: socket.socket, observer: int) -> None:
        set_options(sock, self._timeout_s)
        own = slice(observer * self._slots.games, (observer + 1) * self._slots.games)
        reader = FrameReader(self.table.states[own], self.table.sizes[own], self._slots.state_bytes)
        connection = _Connection(sock, reader, own.start)
        self._connections[sock.fileno()] = self._by_observer[observer] = connection

    def _send(self, connection: _Connection, frames: Buffer) -> None:
        """What the socket cannot take now is sent when it can."""
        try:
            sent = 0 if connection.unsent else connection.sock.send(frames)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._lose(connection, _lost_observer(error))
            return
        if sent < len(frames):
            if not connection.unsent:
                self._epoll.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)
            connection.unsent += frames[sent:]

    def _send_unsent(self, connection: _Connection) -> None:
        del connection.unsent[: connection.sock.send(connection.unsent)]
        if not connection.unsent:
            self._epoll.modify(connection.sock, select.EPOLLIN)


def _lost_observer(error: OSError) -> PeerLost:
    return PeerLost(f"lost an observer's connection: {error.strerror}")
