"""`--transport tcp`: states inside frames on a socket, on one host or across several."""

import bisect
import contextlib
import os
import select
import socket
from collections import defaultdict
from typing import Any

import numpy as np

from bench.errors import BenchError, PeerLost, RunFailed
from bench.host.clock import Clock
from bench.host.waiting import precise_waiter
from bench.serving.layout import Buffer
from bench.serving.slots import Slots, SlotTable
from bench.serving.transports.admission import Admission, Entrance, ask_for_place, lost_agent
from bench.serving.transports.frames import HEADER, BadFrame, FrameReader

_LONGEST_READ = 1 << 20
# Requests wait for `flush` up to this many bytes. More would cost more to copy than a send does.
_LONGEST_HOLD = 1 << 16
_MS_NS = 1_000_000
_CONNECT_S = 5
_LONGEST_QUIET_S = 10  # before the kernel asks whether a silent peer's host is still there
_pack, _HEADER_BYTES = HEADER.pack, HEADER.size


class _Connection:
    __slots__ = ("feed", "first_slot", "is_lost", "read_bytes", "sock", "unsent")

    def __init__(self, sock: socket.socket, reader: FrameReader, first_slot: int) -> None:
        self.sock, self.feed, self.first_slot = sock, reader.feed, first_slot
        # One byte more than can be there, so that a full read is rare and means "read again".
        self.read_bytes = min(reader.most_in_flight + 1, _LONGEST_READ)
        self.unsent, self.is_lost = bytearray(), False


class TcpServer:
    """Never blocks on a peer: not on a stranger, half a frame, or one that reads slowly.

    At either end, a peer whose host has not answered for `timeout_s` is lost; with 0, never.
    """

    def __init__(
        self, entrance: Entrance, slots: Slots, clock: Clock, timeout_s: float = 0
    ) -> None:
        self.table, self.waited_ns, self.may_yield = SlotTable(slots), 0, False
        self._slots, self._clock, self._timeout_s, self.version = slots, clock, timeout_s, 0
        self.admission = Admission(entrance, slots.observers, self._welcome)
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
        _set_options(sock, self._timeout_s)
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


def _set_options(sock: socket.socket, timeout_s: float) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if timeout_s:
        quiet_s = max(min(int(timeout_s) // 2, _LONGEST_QUIET_S), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, quiet_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))


def _connect(address: Any, observer: int, timeout_s: float) -> tuple[socket.socket, int]:
    """Returns the socket, and the observer's place."""
    where, token = address
    try:
        with contextlib.ExitStack() as on_failure:
            sock = socket.create_connection(where, _CONNECT_S if timeout_s else None)
            on_failure.enter_context(sock)
            sock.settimeout(None)
            _set_options(sock, timeout_s)
            place, _, _ = ask_for_place(sock, token, observer)
            on_failure.pop_all()
    except OSError as error:
        raise lost_agent(error) from error
    return sock, place


class TcpClient:
    def __init__(self, address: Any, observer: int, slots: Slots, timeout_s: float = 0) -> None:
        sock, self.place = _connect(address, observer, timeout_s)
        self._sock, self._wait_precisely = sock, precise_waiter(sock.fileno())
        self._replies = np.zeros((slots.games, slots.answer_bytes), np.uint8)
        self._sizes, self._reply_bytes = [0] * slots.games, slots.reply_bytes
        reader = FrameReader(self._replies, self._sizes, slots.reply_bytes, slots.games == 1)
        self._reader = reader
        self._feed, self._read_bytes = reader.feed, min(reader.most_in_flight, _LONGEST_READ)
        self._held, self._fd = bytearray(), sock.fileno()
        # With one game there is nothing to hold a request for, and a read of this length can only
        # be its whole reply.
        self._longest_hold = _LONGEST_HOLD if slots.games > 1 else 0
        self._lone_frame = reader.most_in_flight if slots.games == 1 else -1
        self._lone_reply: bytes | None = None

    def send(self, game: int, states: bytes) -> None:
        header = _pack(game, len(states))
        if len(self._held) + len(states) < self._longest_hold:
            self._held += header
            self._held += states
            return
        if self._held:
            self.flush()
        try:
            written = os.writev(self._fd, (header, states))
            if written < _HEADER_BYTES + len(states):  # a signal came between
                self._sock.sendall((header + states)[written:])
        except OSError as error:
            raise lost_agent(error) from None

    def flush(self) -> None:
        if self._held:
            try:
                self._sock.sendall(self._held)
            except OSError as error:
                raise lost_agent(error) from None
            self._held.clear()

    def poll(self, timeout_ns: int | None) -> list[int]:
        if timeout_ns is not None and not self._wait_precisely(timeout_ns):
            return []
        try:
            data = self._sock.recv(self._read_bytes)
        except OSError as error:
            raise lost_agent(error) from None
        if len(data) == self._lone_frame:
            self._lone_reply = data
            return [0]
        if not data:
            raise PeerLost("the agent closed its connection")
        self._lone_reply = None
        return self._feed(data)

    def reply(self, game: int) -> Buffer:
        if self._lone_reply:
            return self._lone_reply[_HEADER_BYTES:]
        return self._replies[game].data[: self._sizes[game] * self._reply_bytes]

    def exchange(self, states: bytes) -> tuple[Buffer, int]:
        """With one game: send, and wait. Returns the reply, and the version of its weights."""
        self.send(0, states)
        while not self.poll(None):
            pass
        if frame := self._lone_reply:
            return frame[_HEADER_BYTES:], HEADER.unpack_from(frame)[0]
        return self.reply(0), self._reader.version

    def close(self) -> None:
        self._sock.close()
