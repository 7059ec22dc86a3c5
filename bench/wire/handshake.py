"""How every connection begins: the client shows the token, and gets an index or a refusal."""

import contextlib
import hmac
import secrets
import select
import socket
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple

from bench.errors import PeerLost

HELLO = struct.Struct("<32sI")  # the token, and the index that the client wants
ANY_INDEX = 2**32 - 1
# The client's index, the listener's monotonic clock, and the connection's number. A refusal has a
# negative index, and its reason follows as text.
ANSWER = struct.Struct("<iqq")
_FULL, _REFUSED = -1, -2
_LONGEST_REASON = 8000  # a new socket takes this many bytes without blocking
_MOST_UNAUTHENTICATED = 64
_CONNECT_S = 5
_LONGEST_QUIET_S = 10  # before the kernel asks whether a silent peer's host is still there


class Refused(PeerLost):
    """The server is there, and has said why it will not serve."""


class Full(Refused):
    """Every index is taken."""


class Address(NamedTuple):
    where: tuple[str, int] | str  # a TCP port, or the name of a Unix socket or of an RPC worker
    token: bytes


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
        name = f"\0actorbench-{secrets.token_hex(8)}"
        return Listener(socket.create_server(name, family=socket.AF_UNIX, backlog=1024))

    @property
    def address(self) -> Address:
        where = self.sock.getsockname()
        return Address(where.decode() if isinstance(where, bytes) else where, self.token)


class Acceptor:
    """The listening side of the handshake. It never blocks on a peer.

    Its owner calls `accept_next`. Or it passes an `epoll` of its own, and calls `attend` for each
    descriptor there that it does not know. Then `on_accept` gets each authenticated socket, which
    stays in `epoll`, and its index below `capacity`. Each client also gets the descriptors `fds`.
    """

    def __init__(
        self,
        listener: Listener,
        capacity: int,
        epoll: "select.epoll | None" = None,
        on_accept: Callable[[socket.socket, int], None] | None = None,
        fds: Sequence[int] = (),
    ) -> None:
        self._listener, self._token = listener.sock, listener.token
        self._capacity, self._fds, self._poller = capacity, fds, epoll or select.poll()
        self._on_accept = on_accept or (lambda sock, index: self._poller.unregister(sock))
        self.refusal: str | None = None  # if set, all who have the token are told this instead
        self.connections = 0  # accepted so far
        self.accepted: dict[int, socket.socket] = {}  # by index; removing one frees that index
        self._unauthenticated: dict[int, tuple[socket.socket, bytearray]] = {}  # by descriptor
        self._listener.setblocking(False)
        self._poller.register(self._listener, select.POLLIN)

    def attend(self, fd: int) -> None:
        """Accept a connection, or read more of its hello."""
        try:
            if fd == self._listener.fileno():
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._unauthenticated) >= _MOST_UNAUTHENTICATED + self._capacity:
                    self._hang_up(next(iter(self._unauthenticated)))
                self._unauthenticated[sock.fileno()] = (sock, bytearray())
                self._poller.register(sock, select.POLLIN)
            elif fd in self._unauthenticated:
                self._read_hello(fd)
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up(fd)

    def accept_next(self, timeout_ms: float | None) -> dict[int, socket.socket]:
        """Take each waiting connection one step further. Returns those that this has accepted."""
        known = set(self.accepted)
        for fd, _ in self._poller.poll(timeout_ms):
            self.attend(fd)
        return {index: sock for index, sock in self.accepted.items() if index not in known}

    def disconnect(self, index: int) -> None:
        """The index stays taken."""
        self._poller.unregister(self.accepted[index])
        self.accepted[index].close()

    def stop_listening(self) -> None:
        for sock in [self._listener, *(sock for sock, _ in self._unauthenticated.values())]:
            sock.close()

    def close(self) -> None:
        self.stop_listening()
        for sock in self.accepted.values():
            sock.close()

    def _read_hello(self, fd: int) -> None:
        sock, hello = self._unauthenticated[fd]
        data = sock.recv(HELLO.size - len(hello))
        if not data:
            self._hang_up(fd)
            return
        hello += data
        if len(hello) < HELLO.size:
            return
        token, wanted = HELLO.unpack(hello)
        if not hmac.compare_digest(token, self._token):
            self._refuse(sock, _REFUSED, "the token is wrong; it may be that of an earlier server")
        elif self.refusal:
            self._refuse(sock, _REFUSED, self.refusal)
        elif (index := self._free_index(wanted)) is None:
            self._refuse(sock, _FULL, "no slot is free")
        else:
            self._accept(sock, index)

    def _free_index(self, wanted: int) -> int | None:
        """The lowest, since a batch of neighbouring slots needs no gathering."""
        indexes = range(self._capacity)
        if wanted != ANY_INDEX:
            indexes = indexes[wanted : wanted + 1]
        return next((index for index in indexes if index not in self.accepted), None)

    def _accept(self, sock: socket.socket, index: int) -> None:
        answer = ANSWER.pack(index, monotonic_ns(), self.connections + 1)
        if self._fds:
            socket.send_fds(sock, [answer], self._fds)
        else:
            sock.send(answer)
        self.connections += 1
        self.accepted[index] = self._unauthenticated.pop(sock.fileno())[0]
        self._on_accept(sock, index)

    def _refuse(self, sock: socket.socket, code: int, reason: str) -> None:
        text = reason.encode(errors="replace")
        if len(text) > _LONGEST_REASON:  # a traceback says the most at its two ends
            text = text[: _LONGEST_REASON // 2 - 3] + b"..." + text[-_LONGEST_REASON // 2 :]
        sock.send(ANSWER.pack(code, 0, 0) + text)
        self._hang_up(sock.fileno())

    def _hang_up(self, fd: int) -> None:
        if fd in self._unauthenticated:
            self._poller.unregister(fd)
            self._unauthenticated.pop(fd)[0].close()


class Joined(NamedTuple):
    sock: socket.socket  # it blocks, with no timeout
    client_index: int
    connection: int  # unlike an index, this number is never used again
    fds: list[int]
    # How far our monotonic clock is behind the listener's. On one host that is 0, unless the two
    # processes are in different time namespaces.
    behind_ns: int


def join(address: Address, wanted: int, timeout_s: float | None) -> Joined:
    """The connecting side. Without a timeout, the process's watchdog is the deadline."""
    is_local = isinstance(address.where, str)
    with contextlib.ExitStack() as on_failure:
        try:
            sock = socket.socket(socket.AF_UNIX if is_local else socket.AF_INET)
            on_failure.enter_context(sock)
            sock.settimeout(timeout_s and _CONNECT_S)
            sock.connect(address.where)
            sock.settimeout(timeout_s)
            before_ns = monotonic_ns()
            sock.sendall(HELLO.pack(address.token, wanted))
            answer, fds, _, _ = socket.recv_fds(sock, ANSWER.size, 1)
            after_ns = monotonic_ns()
            if len(answer) < ANSWER.size:
                raise PeerLost("the agent closed its connection")
            index, their_ns, connection = ANSWER.unpack(answer)
            if index < 0:
                raise (Full if index == _FULL else Refused)(read_reason(sock))
        except OSError as error:
            raise lost_agent(error) from error
        sock.settimeout(None)
        on_failure.pop_all()
    behind_ns = 0 if before_ns <= their_ns <= after_ns else their_ns - after_ns
    return Joined(sock, index, connection, fds, behind_ns)


def read_reason(sock: socket.socket) -> str:
    """The text that a peer sends before it hangs up."""
    text = b""
    with contextlib.suppress(ConnectionResetError):
        while part := sock.recv(_LONGEST_REASON - len(text)):
            text += part
    return text.decode(errors="replace")


def set_tcp_options(sock: socket.socket, timeout_s: float | None) -> None:
    """A peer whose host has not answered for `timeout_s` is lost."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if timeout_s:
        quiet_s = max(min(int(timeout_s) // 2, _LONGEST_QUIET_S), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, quiet_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))


def lost_agent(error: OSError) -> PeerLost:
    return PeerLost(f"cannot reach the agent: {error.strerror or error}")
