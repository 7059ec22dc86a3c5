"""Frames over stream sockets: the server and client that `tcp` and `shm` share."""

import hmac
import secrets
import select
import socket
import struct
from typing import Any

from bench.errors import PeerLost, RunFailed
from bench.host.clock import Clock
from bench.host.waiting import precise_waiter
from bench.serving.layout import Buffer
from bench.serving.transports.frames import HEADER, BadFrame, FrameReader
from bench.serving.transports.protocol import Reply, Request, Slots

HELLO = struct.Struct("<32sI")  # the run's token, and the observer's number
WELCOME = b"!"
_MOST_STRANGERS = 64
_LONGEST_READ = 1 << 20
_MS_NS = 1_000_000
_pack, _HEADER_BYTES = HEADER.pack, HEADER.size


class _Connection:
    __slots__ = ("feed", "first_slot", "read_bytes", "sock", "unsent")

    def __init__(self, sock: socket.socket, reader: FrameReader, first_slot: int) -> None:
        self.sock, self.feed, self.first_slot = sock, reader.feed, first_slot
        # One byte more than can be there, so that a full read is rare and means "read again".
        self.read_bytes = min(reader.most_in_flight + 1, _LONGEST_READ)
        self.unsent = bytearray()


class StreamServer:
    """Never blocks on a peer: not on a stranger, half a frame, or one that reads slowly."""

    def __init__(self, listener: socket.socket, slots: Slots, clock: Clock) -> None:
        self._listener, self._slots, self._clock = listener, slots, clock
        self._token = secrets.token_bytes(32)
        self.address: Any = (listener.getsockname(), self._token)
        self.waited_ns = 0
        self._connections: dict[int, _Connection] = {}
        self._by_observer: list[Any] = [None] * slots.observers
        self._strangers: dict[int, tuple[socket.socket, bytearray]] = {}
        self._epoll = select.epoll()
        self._wait_precisely = precise_waiter(self._epoll.fileno())
        listener.setblocking(False)
        self._epoll.register(listener, select.EPOLLIN)

    def welcome(self, sock: socket.socket, observer: int) -> FrameReader:
        """Admit an observer that has shown the token."""
        raise NotImplementedError

    def poll(self, timeout_ns: int, enough: int = 1) -> list[Request]:
        clock, connections, state_bytes = self._clock, self._connections, self._slots.state_bytes
        before = clock()
        if timeout_ns >= _MS_NS:
            # epoll rounds up to whole milliseconds; return early, and be asked for the rest.
            events = self._epoll.poll((timeout_ns // _MS_NS - 0.5) / 1000, len(connections) + 8)
        else:
            if timeout_ns:
                self._wait_precisely(timeout_ns)
            events = self._epoll.poll(0, len(connections) + 8)
        if timeout_ns:
            self.waited_ns += clock() - before
        arrived: list[Request] = []
        for fd, event in events:
            connection = connections.get(fd)
            if connection is None:
                self._meet(fd)
                continue
            try:
                if event & select.EPOLLOUT:
                    self._flush(connection)
                size = wanted = connection.read_bytes
                while size == wanted:
                    data = connection.sock.recv(wanted)
                    read_ns, size = clock(), len(data)
                    for game, states in connection.feed(data):
                        slot = connection.first_slot + game
                        arrived.append((slot, states, len(states) // state_bytes, read_ns))
                if not size:
                    raise PeerLost("an observer closed its connection")
            except BlockingIOError:
                pass
            except OSError as error:
                raise PeerLost(f"lost an observer's connection: {error.strerror}") from None
            except BadFrame as error:
                raise RunFailed(f"an observer sent a damaged request: {error}") from None
        return arrived

    def reply(self, slots: list[int], rows: list[Buffer]) -> list[int]:
        clock, games, by_observer = self._clock, self._slots.games, self._by_observer
        stamps = []
        for slot, row in zip(slots, rows):
            connection = by_observer[slot // games]
            frame = _pack(slot % games, len(row)) + row
            stamps.append(clock())
            try:
                sent = 0 if connection.unsent else connection.sock.send(frame)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise PeerLost(f"lost an observer's connection: {error.strerror}") from None
            if sent < len(frame):
                if not connection.unsent:
                    self._epoll.modify(connection.sock, select.EPOLLIN | select.EPOLLOUT)
                connection.unsent += frame[sent:]
        return stamps

    def close(self) -> None:
        for connection in self._connections.values():
            connection.sock.close()
        for sock, _ in self._strangers.values():
            sock.close()
        self._listener.close()
        self._epoll.close()

    def _flush(self, connection: _Connection) -> None:
        del connection.unsent[: connection.sock.send(connection.unsent)]
        if not connection.unsent:
            self._epoll.modify(connection.sock, select.EPOLLIN)

    def _meet(self, fd: int) -> None:
        """Accept a connection, or read more of its hello."""
        try:
            if fd == self._listener.fileno():
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._strangers) >= _MOST_STRANGERS + self._slots.observers:
                    self._dismiss(next(iter(self._strangers)))
                self._strangers[sock.fileno()] = (sock, bytearray())
                self._epoll.register(sock, select.EPOLLIN)
            elif fd in self._strangers:
                self._read_hello(fd)
        except BlockingIOError:
            pass
        except OSError:
            self._dismiss(fd)

    def _read_hello(self, fd: int) -> None:
        sock, hello = self._strangers[fd]
        data = sock.recv(HELLO.size - len(hello))
        hello += data
        if data and len(hello) < HELLO.size:
            return
        token, observer = HELLO.unpack(hello.ljust(HELLO.size))
        is_free = observer < self._slots.observers and self._by_observer[observer] is None
        if not (data and hmac.compare_digest(token, self._token) and is_free):
            self._dismiss(fd)
            return
        connection = _Connection(sock, self.welcome(sock, observer), observer * self._slots.games)
        self._connections[fd] = self._by_observer[observer] = connection
        del self._strangers[fd]

    def _dismiss(self, fd: int) -> None:
        if fd in self._strangers:
            self._epoll.unregister(fd)
            self._strangers.pop(fd)[0].close()


class StreamClient:
    """The reading half of a client; each transport sends in its own way."""

    def __init__(self, sock: socket.socket, slots: Slots) -> None:
        sock.settimeout(None)
        self._sock, self._wait_precisely = sock, precise_waiter(sock.fileno())
        reader = FrameReader(slots.games, slots.reply_bytes, slots.most_states)
        self._feed, self._read_bytes = reader.feed, min(reader.most_in_flight, _LONGEST_READ)
        # With one game, a read of this length can only be its whole reply.
        self._lone_frame = reader.most_in_flight if slots.games == 1 else -1

    def poll(self, timeout_ns: int | None) -> list[Reply]:
        sock = self._sock
        if timeout_ns is not None and not self._wait_precisely(timeout_ns):
            return []
        try:
            data = sock.recv(self._read_bytes)
        except OSError as error:
            raise lost_agent(error) from None
        if len(data) == self._lone_frame:
            return [(0, data[_HEADER_BYTES:])]
        if not data:
            raise PeerLost("the agent closed its connection")
        return self._feed(data)

    def close(self) -> None:
        self._sock.close()


def lost_agent(error: OSError) -> PeerLost:
    return PeerLost(f"cannot reach the agent: {error.strerror or error}")
