"""How every connection begins: the client shows the token, and gets an index or a refusal."""

import contextlib
import hmac
import secrets
import select
import socket
import struct
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from time import monotonic_ns
from typing import NamedTuple

from bench.errors import PeerLost
from bench.host.tracebacks import reraise_if_users

HELLO = struct.Struct("<32sI")  # the token, and the index that the client wants
ANY_INDEX = 2**32 - 1
# The client's index, and the listener's monotonic clock. In place of an index there may be one of
# these codes. Then text follows, or with DESCRIBED a model's description, and the connection ends.
ANSWER = struct.Struct("<iq")
FULL, REFUSED, NO_MODEL, DESCRIBED = -1, -2, -3, -4
LONGEST_TEXT = 8000
_LONGEST_DESCRIPTION = 1 << 30  # it holds an example
_MOST_UNAUTHENTICATED = 64
_CONNECT_S = 5
_LONGEST_QUIET_S = 10  # before the kernel asks whether a silent peer's host is still there


class Refused(PeerLost):
    """The server is there, and has said why it will not serve."""


class Full(Refused):
    """Every index is taken."""


class NoModel(Refused):
    """The server has no model of the name that was asked for."""


class Described(Refused):
    """The client does not know the model as it is now. `description` says how it is."""

    def __init__(self, description: bytes) -> None:
        super().__init__("the server sent the description of a model")
        self.description = description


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


class Authenticator:
    """The listening side of the handshake. It never blocks on a peer.

    `on_hello` gets each socket that has shown the token, and the index that it wants. Call
    `attend_next`; or pass an `epoll`, and call `attend` for each descriptor that you do not know.
    """

    def __init__(
        self,
        listener: Listener,
        on_hello: Callable[[socket.socket, int], object],
        expected: int,
        epoll: "select.epoll | None" = None,
    ) -> None:
        """`expected` is how many clients may connect at the same moment."""
        self._listener, self._token, self._on_hello = listener.sock, listener.token, on_hello
        self._poller, self._most = epoll or select.poll(), _MOST_UNAUTHENTICATED + expected
        self._unauthenticated: dict[int, tuple[socket.socket, bytearray]] = {}  # by descriptor
        self._listener.setblocking(False)
        self._poller.register(self._listener, select.POLLIN)

    def attend(self, fd: int) -> None:
        """Accept a connection, or read more of its hello."""
        try:
            if fd == self._listener.fileno():
                sock, _ = self._listener.accept()
                sock.setblocking(False)
                if len(self._unauthenticated) >= self._most:
                    self._hang_up(next(iter(self._unauthenticated)))
                self._unauthenticated[sock.fileno()] = (sock, bytearray())
                self._poller.register(sock, select.POLLIN)
            elif fd in self._unauthenticated:
                self._read_hello(fd)
        except BlockingIOError:
            pass
        except OSError:
            self._hang_up(fd)

    def attend_next(self, timeout_ms: float | None) -> None:
        """Take each waiting connection one step further."""
        for fd, _ in self._poller.poll(timeout_ms):
            self.attend(fd)

    def close(self) -> None:
        for sock in [self._listener, *(sock for sock, _ in self._unauthenticated.values())]:
            sock.close()

    def _read_hello(self, fd: int) -> None:
        sock, hello = self._unauthenticated[fd]
        data = sock.recv(HELLO.size - len(hello))
        hello += data
        if not data:
            self._hang_up(fd)
        elif len(hello) == HELLO.size:
            self._poller.unregister(fd)
            del self._unauthenticated[fd]
            token, wanted = HELLO.unpack(hello)
            if hmac.compare_digest(token, self._token):
                self._on_hello(sock, wanted)
            else:
                refuse(sock, REFUSED, "the token is wrong; it may be that of an earlier server")

    def _hang_up(self, fd: int) -> None:
        if fd in self._unauthenticated:
            self._poller.unregister(fd)
            self._unauthenticated.pop(fd)[0].close()


class Acceptor(Authenticator):
    """Accepts one connection for each index below `capacity`."""

    def __init__(self, listener: Listener, capacity: int) -> None:
        super().__init__(listener, self._accept, capacity)
        self._capacity = capacity
        self.accepted: dict[int, socket.socket] = {}

    def accept_next(self, timeout_ms: float | None) -> dict[int, socket.socket]:
        """Returns the connections that this step has accepted."""
        known = set(self.accepted)
        self.attend_next(timeout_ms)
        return {index: sock for index, sock in self.accepted.items() if index not in known}

    def _accept(self, sock: socket.socket, wanted: int) -> None:
        if (index := free_index(self.accepted, self._capacity, wanted)) is None:
            refuse(sock, FULL)
        else:
            self.accepted[index] = sock
            welcome(sock, index)


def free_index(taken: Container[int], capacity: int, wanted: int) -> int | None:
    """The lowest, since a batch of neighbouring slots needs no gathering."""
    indexes = range(capacity) if wanted == ANY_INDEX else range(capacity)[wanted : wanted + 1]
    return next((index for index in indexes if index not in taken), None)


def welcome(sock: socket.socket, index: int, fds: Sequence[int] = ()) -> None:
    answer = ANSWER.pack(index, monotonic_ns())
    with contextlib.suppress(OSError):  # reading will show that the client is gone
        socket.send_fds(sock, [answer], fds) if fds else sock.send(answer)


def refuse(sock: socket.socket, code: int, reason: str = "no slot is free") -> None:
    with sock, contextlib.suppress(OSError):
        sock.send(ANSWER.pack(code, 0) + shortened(reason))


def shortened(text: str) -> bytes:
    """So few bytes that an idle socket takes them at once. A traceback says most at its ends."""
    data = text.encode(errors="backslashreplace")
    if len(data) > LONGEST_TEXT:
        return data[: LONGEST_TEXT // 2 - 3] + b"..." + data[-LONGEST_TEXT // 2 :]
    return data


class Joined(NamedTuple):
    sock: socket.socket  # it blocks, with no timeout
    client_index: int
    fds: list[int]
    # How far our monotonic clock is behind the listener's. On one host that is 0, unless the two
    # processes are in different time namespaces.
    behind_ns: int


def join(address: Address, wanted: int, timeout_s: float | None, more: bytes = b"") -> Joined:
    """The connecting side. `more` follows the hello.

    Without a timeout, the process's watchdog is the deadline.
    """
    try:
        sock = socket.socket(socket.AF_UNIX if isinstance(address.where, str) else socket.AF_INET)
        try:
            return _shake_hands(sock, address, HELLO.pack(address.token, wanted) + more, timeout_s)
        except BaseException:
            sock.close()
            raise
    except OSError as error:
        raise lost_agent(error) from error


def _shake_hands(
    sock: socket.socket, address: Address, hello: bytes, timeout_s: float | None
) -> Joined:
    sock.settimeout(timeout_s and min(timeout_s, _CONNECT_S))
    sock.connect(address.where)
    sock.settimeout(timeout_s)
    before_ns = monotonic_ns()
    sock.sendall(hello)
    answer, fds, _, _ = socket.recv_fds(sock, ANSWER.size, 2)
    after_ns = monotonic_ns()
    if len(answer) < ANSWER.size:
        raise PeerLost("the agent closed its connection")
    index, their_ns = ANSWER.unpack(answer)
    if index == DESCRIBED:
        raise Described(read_to_end(sock, _LONGEST_DESCRIPTION))
    if index < 0:
        kind = {FULL: Full, NO_MODEL: NoModel}.get(index, Refused)
        raise kind(read_to_end(sock).decode(errors="replace"))
    sock.settimeout(None)
    return Joined(sock, index, fds, 0 if before_ns <= their_ns <= after_ns else their_ns - after_ns)


def read_to_end(sock: socket.socket, most: int = 2 * LONGEST_TEXT) -> bytes:
    """What a peer sends before it hangs up."""
    data = bytearray()
    try:
        while part := sock.recv(min(most - len(data), 1 << 20)):
            data += part
    except ConnectionResetError as error:
        reraise_if_users(error)
    return bytes(data)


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
    reraise_if_users(error)
    return PeerLost(f"cannot reach the agent: {error.strerror or error}")
