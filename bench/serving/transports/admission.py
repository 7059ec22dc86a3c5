"""How `tcp` and `shm` admit an observer: it connects to a socket, and shows the run's token."""

import hmac
import secrets
import select
import socket
import struct
from collections.abc import Callable

from bench.errors import PeerLost

HELLO = struct.Struct("<32sI")  # the token, and the observer's number
WELCOME = b"!"
_MOST_STRANGERS = 64


class Admission:
    """Never blocks on a peer.

    Its owner polls `epoll`, and calls `meet` for each descriptor that it does not know. `welcome`
    gets each admitted socket, which stays in `epoll`, and its observer's number.
    """

    def __init__(
        self, listener: socket.socket, observers: int, welcome: Callable[[socket.socket, int], None]
    ) -> None:
        self._listener, self._observers, self._welcome = listener, observers, welcome
        self._token = secrets.token_bytes(32)
        self.address = (listener.getsockname(), self._token)
        self._admitted: dict[int, socket.socket] = {}  # by observer
        self._strangers: dict[int, tuple[socket.socket, bytearray]] = {}  # by descriptor
        self.epoll = select.epoll()
        listener.setblocking(False)
        self.epoll.register(listener, select.EPOLLIN)

    def meet(self, fd: int) -> None:
        """Accept a connection, or read more of its hello."""
        try:
            if fd == self._listener.fileno():
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._strangers) >= _MOST_STRANGERS + self._observers:
                    self._dismiss(next(iter(self._strangers)))
                self._strangers[sock.fileno()] = (sock, bytearray())
                self.epoll.register(sock, select.EPOLLIN)
            elif fd in self._strangers:
                self._read_hello(fd)
        except BlockingIOError:
            pass
        except OSError:
            self._dismiss(fd)

    def close(self) -> None:
        strangers = [sock for sock, _ in self._strangers.values()]
        for sock in [self._listener, *strangers, *self._admitted.values()]:
            sock.close()
        self.epoll.close()

    def _read_hello(self, fd: int) -> None:
        sock, hello = self._strangers[fd]
        data = sock.recv(HELLO.size - len(hello))
        hello += data
        if data and len(hello) < HELLO.size:
            return
        token, observer = HELLO.unpack(hello.ljust(HELLO.size))
        is_free = observer < self._observers and observer not in self._admitted
        if not (data and hmac.compare_digest(token, self._token) and is_free):
            self._dismiss(fd)
            return
        self._welcome(sock, observer)
        self._admitted[observer] = sock
        del self._strangers[fd]

    def _dismiss(self, fd: int) -> None:
        if fd in self._strangers:
            self.epoll.unregister(fd)
            self._strangers.pop(fd)[0].close()


def lost_agent(error: OSError) -> PeerLost:
    return PeerLost(f"cannot reach the agent: {error.strerror or error}")
