"""An observer's connections to a target: one for each game, opened when it is first needed.

Nothing blocks but `poll`, so a slow handshake or a large request holds up no other game. Only the
named address is contacted: there is no proxy, and a redirect is a failure.
"""

import contextlib
import os
import selectors
import socket
import ssl
from time import perf_counter_ns

from bench.errors import BadInput
from bench.host.waiting import precise_waiter
from bench.plan.target import KEY, Target
from bench.target.streams import Failed, HttpStream, Reply, Stream, WebSocketStream

Outcome = Reply | Failed
_READ_BYTES = 1 << 18
_MAY_HAVE_CLOSED_NS = 200_000_000  # a server may close a connection that has been idle so long
_LONGEST_QUOTE = 400
_READ, _WRITE = selectors.EVENT_READ, selectors.EVENT_WRITE


def authorization(target: Target) -> dict[str, str]:
    """The header with the user's key. A key with a space in it names its own scheme."""
    key = os.environ.get(KEY, "").strip()
    if not (key.isascii() and key.isprintable()):
        raise BadInput(f"{KEY} must be one line of ASCII")
    scheme = "" if " " in key else "Api-Key " if target.is_openpi else "Bearer "
    return {"Authorization": scheme + key} if key else {}


def quoted(failure: Exception) -> str:
    """A server's words as one short line, without the key that it may have echoed."""
    text = str(failure)
    if secret := os.environ.get(KEY, "").strip().rpartition(" ")[2]:
        text = text.replace(secret, "***")
    text, half = " ".join(text.split()), _LONGEST_QUOTE // 2
    # A traceback says most at its ends.
    return f"{text[:half]} ... {text[-half:]}" if len(text) > _LONGEST_QUOTE else text


class _Connection:
    def __init__(self, sock: socket.socket, stream: Stream) -> None:
        self.sock, self.stream = sock, stream
        self.unsent = memoryview(b"")
        self.events, self.used_ns = _READ | _WRITE, perf_counter_ns()

    def write(self) -> int:
        """Returns the events to wait for. With TLS, this also drives the handshake."""
        if output := self.stream.take_output():
            self.unsent = memoryview(bytes(self.unsent) + output if self.unsent else output)
        try:
            while self.unsent:
                self.unsent = self.unsent[self.sock.send(self.unsent) :]
        except (BlockingIOError, ssl.SSLWantWriteError):
            return _READ | _WRITE
        except ssl.SSLWantReadError:
            pass
        return _READ

    def read(self) -> Reply | None:
        try:
            while True:
                data = self.sock.recv(_READ_BYTES)
                reply = self.stream.feed(data)
                if reply or not (isinstance(self.sock, ssl.SSLSocket) and self.sock.pending()):
                    return reply
        except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
            return None


class Connections:
    def __init__(self, target: Target, timeout_s: float, most_bytes: int) -> None:
        """Raises OSError if the target cannot be reached. `most_bytes` bounds a reply."""
        self._target, self._timeout_s, self._most_bytes = target, timeout_s, most_bytes
        with socket.create_connection((target.host, target.port), timeout_s) as first:
            self._family, self.peer = first.family, first.getpeername()
        self._tls = ssl.create_default_context() if target.uses_tls else None
        self._selector = selectors.EpollSelector()
        self._wait = precise_waiter(self._selector.fileno())
        self._open: dict[int, _Connection] = {}  # these three are by game
        self._deadlines: dict[int, int] = {}  # of the requests under way, the oldest first
        self._outcomes: dict[int, Outcome] = {}

    def send(self, game: int, message: bytes) -> None:
        now_ns, connection = perf_counter_ns(), self._open.get(game)
        if connection and now_ns - connection.used_ns > _MAY_HAVE_CLOSED_NS:
            self._attend(game, _READ)
        self._deadlines[game] = now_ns + round(self._timeout_s * 1e9)
        try:
            connection = self._open.get(game) or self._connect(game)
        except OSError as error:
            self._fail(game, error)
            return
        connection.stream.send(message)
        self._attend(game, _WRITE)

    def poll(self, timeout_ns: int | None) -> dict[int, Outcome]:
        """What has become of requests, by game. It may return early, with none."""
        deadline_ns = next(iter(self._deadlines.values()), None)
        if self._outcomes:
            timeout_ns = 0
        elif deadline_ns is not None:
            left_ns = max(deadline_ns - perf_counter_ns(), 0)
            timeout_ns = left_ns if timeout_ns is None else min(timeout_ns, left_ns)
        ready = self._selector.select(0) if self._wait(timeout_ns or 0) else []
        for key, events in ready:
            self._attend(key.data, events)
        busy, now_ns = {key.data for key, _ in ready}, perf_counter_ns()
        if deadline_ns is not None and now_ns >= deadline_ns:
            late = Failed("timeout", f"no reply came within --timeout_s {self._timeout_s:g}")
            for game, at_ns in list(self._deadlines.items()):
                # A reply that is being read may have lain there while the observer was thinking.
                if now_ns >= at_ns + (_MAY_HAVE_CLOSED_NS if game in busy else 0):
                    self._fail(game, late)
        outcomes, self._outcomes = self._outcomes, {}
        return outcomes

    def ask(self, message: bytes) -> Reply:
        """Send one request, and wait for its reply. Raises `Failed`."""
        self.send(0, message)
        while not (outcomes := self.poll(None)):
            pass
        if isinstance(outcomes[0], Failed):
            raise outcomes[0]
        return outcomes[0]

    def drop(self, game: int) -> None:
        """The game's next request gets a new connection."""
        if connection := self._open.pop(game, None):
            self._selector.unregister(connection.sock)
            with connection.sock, contextlib.suppress(OSError):
                connection.stream.close()
                connection.write()

    def close(self) -> None:
        for game in list(self._open):
            self.drop(game)
        self._selector.close()

    def _connect(self, game: int) -> _Connection:
        sock, target = socket.socket(self._family), self._target
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:
            sock = self._tls.wrap_socket(
                sock, server_hostname=target.host, do_handshake_on_connect=False
            )
        sock.connect_ex(self.peer)  # the first write shows how it went
        stream: Stream = (
            WebSocketStream(target, authorization(target), self._most_bytes)
            if target.is_openpi
            else HttpStream(self._most_bytes)
        )
        self._open[game] = connection = _Connection(sock, stream)
        self._selector.register(sock, connection.events, game)
        return connection

    def _attend(self, game: int, events: int) -> None:
        connection = self._open[game]
        try:
            reply = connection.read() if events & _READ else None
            wanted = _READ if reply and not connection.stream.is_reusable else connection.write()
        except (Failed, OSError) as error:
            self._fail(game, error)
            return
        if wanted != connection.events:
            connection.events = wanted
            self._selector.modify(connection.sock, wanted, game)
        if reply:
            is_awaited = self._deadlines.pop(game, None) is not None
            connection.used_ns = perf_counter_ns()
            if is_awaited:
                self._outcomes[game] = reply
            if not (is_awaited and connection.stream.is_reusable) or connection.unsent:
                self.drop(game)

    def _fail(self, game: int, error: Failed | OSError) -> None:
        self.drop(game)
        if isinstance(error, ssl.SSLCertVerificationError):
            error = Failed(
                "closed",
                f"its certificate is not trusted ({error.verify_message}); if you trust its "
                "authority, name that one's file in SSL_CERT_FILE",
            )
        elif isinstance(error, OSError):
            error = Failed("closed", f"the connection failed: {error.strerror or error}")
        if self._deadlines.pop(game, None) is not None:
            self._outcomes[game] = error
