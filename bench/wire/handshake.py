"""How `tcp` and `shm` admit an observer: it connects to a socket, and shows the server's token."""

import hmac
import secrets
import select
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns

from bench.errors import BenchError, PeerLost

HELLO = struct.Struct("<32sI")  # the token, and the number of the place that the observer wants
ANY_PLACE = 2**32 - 1
# The place that it gets, and the agent's monotonic clock. Or a refusal, and the length of the
# reason that follows.
_ANSWER = struct.Struct("<iqq")
_FULL, _REFUSED = -1, -2
_LONGEST_REASON = 8000  # a new socket takes this much without blocking
_MOST_STRANGERS = 64


class Refused(PeerLost):
    """The server is there, and has said why it will not serve."""


class Full(Refused):
    """Every place is taken."""


@dataclass(frozen=True)
class Listener:
    sock: socket.socket
    token: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    @staticmethod
    def on_port(host: str, port: int = 0) -> "Listener":
        return Listener(socket.create_server((host, port), backlog=1024))

    @staticmethod
    def on_this_host() -> "Listener":
        """The socket is abstract, so it vanishes with the last process."""
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0actorbench-{secrets.token_hex(8)}")
        listener.listen(1024)
        return Listener(listener)


class Admission:
    """Never blocks on a peer.

    Its owner polls `epoll`, and calls `meet` for each descriptor that it does not know. `welcome`
    gets each admitted socket, which stays in `epoll`, and its place. Each also gets the `fds`.
    """

    def __init__(
        self,
        listener: Listener,
        places: int,
        welcome: Callable[[socket.socket, int], None],
        fds: Sequence[int] = (),
    ) -> None:
        self._listener, self._token = listener.sock, listener.token
        self._places, self._welcome, self._fds = places, welcome, fds
        self.address = (self._listener.getsockname(), self._token)
        self.connections = 0
        self.refusal: str | None = None  # if set, all who have the token are told this instead
        self.on_join: Callable[[int], None] = lambda place: None
        # Without this, an observer that leaves is an error.
        self.on_leave: Callable[[int], None] | None = None
        self._admitted: dict[int, socket.socket] = {}  # by place
        self._strangers: dict[int, tuple[socket.socket, bytearray]] = {}  # by descriptor
        self.epoll = select.epoll()
        self._listener.setblocking(False)
        self.epoll.register(self._listener, select.EPOLLIN)

    def meet(self, fd: int) -> None:
        """Accept a connection, or read more of its hello."""
        try:
            if fd == self._listener.fileno():
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._strangers) >= _MOST_STRANGERS + self._places:
                    self._dismiss(next(iter(self._strangers)))
                self._strangers[sock.fileno()] = (sock, bytearray())
                self.epoll.register(sock, select.EPOLLIN)
            elif fd in self._strangers:
                self._read_hello(fd)
        except BlockingIOError:
            pass
        except OSError:
            self._dismiss(fd)

    def lose(self, place: int, error: BenchError) -> None:
        """That observer is gone. Its place stays taken until `vacate`."""
        if not self.on_leave:
            raise error from None
        self.epoll.unregister(self._admitted[place])
        self._admitted[place].close()
        self.on_leave(place)

    def vacate(self, place: int) -> None:
        del self._admitted[place]

    def close(self) -> None:
        strangers = [sock for sock, _ in self._strangers.values()]
        for sock in [self._listener, *strangers, *self._admitted.values()]:
            sock.close()
        self.epoll.close()

    def _read_hello(self, fd: int) -> None:
        sock, hello = self._strangers[fd]
        data = sock.recv(HELLO.size - len(hello))
        if not data:
            self._dismiss(fd)
            return
        hello += data
        if len(hello) < HELLO.size:
            return
        token, wanted = HELLO.unpack(hello)
        if not hmac.compare_digest(token, self._token):
            self._refuse(sock, _REFUSED, "the token is wrong; it may be that of an earlier server")
        elif self.refusal:
            self._refuse(sock, _REFUSED, self.refusal)
        elif (place := self._free_place(wanted)) is None:
            self._refuse(sock, _FULL, "no place is free")
        else:
            self._admit(sock, place)

    def _free_place(self, wanted: int) -> int | None:
        """The lowest, since a batch of neighbours needs no gathering."""
        places = range(self._places)
        if wanted != ANY_PLACE:
            places = places[wanted : wanted + 1]
        return next((place for place in places if place not in self._admitted), None)

    def _admit(self, sock: socket.socket, place: int) -> None:
        answer = _ANSWER.pack(place, monotonic_ns(), self.connections + 1)
        if self._fds:
            socket.send_fds(sock, [answer], self._fds)
        else:
            sock.send(answer)
        self._welcome(sock, place)
        self._admitted[place] = self._strangers.pop(sock.fileno())[0]
        self.connections += 1
        self.on_join(place)

    def _refuse(self, sock: socket.socket, code: int, reason: str) -> None:
        text = reason.encode(errors="replace")
        if len(text) > _LONGEST_REASON:  # a traceback says the most at its two ends
            text = text[: _LONGEST_REASON // 2 - 3] + b"..." + text[-_LONGEST_REASON // 2 :]
        sock.send(_ANSWER.pack(code, len(text), 0) + text)
        self._dismiss(sock.fileno())

    def _dismiss(self, fd: int) -> None:
        if fd in self._strangers:
            self.epoll.unregister(fd)
            self._strangers.pop(fd)[0].close()


def ask_for_place(
    sock: socket.socket, token: bytes, wanted: int
) -> tuple[int, int, int, list[int]]:
    """The observer's side. Returns its place, the agent's monotonic clock, and any descriptor."""
    sock.sendall(HELLO.pack(token, wanted))
    answer, fds, _, _ = socket.recv_fds(sock, _ANSWER.size, 1)
    if len(answer) < _ANSWER.size:
        raise PeerLost("the agent closed its connection")
    place, number, connection = _ANSWER.unpack(answer)
    if place < 0:
        reason = sock.recv(min(max(number, 0), _LONGEST_REASON), socket.MSG_WAITALL)
        raise (Full if place == _FULL else Refused)(reason.decode(errors="replace"))
    return place, number, connection, fds


def lost_agent(error: OSError) -> PeerLost:
    return PeerLost(f"cannot reach the agent: {error.strerror or error}")
