"""Clock probes over a TCP socket of their own: one byte out, the reference's time back."""

import contextlib
import selectors
import socket
import struct
import threading
import time

from bench.host.clock import Clock

_TIME = struct.Struct("<4sq")
_MAGIC = b"abck"
_MOST_CONNECTIONS = 256
_PROBES, _FEWEST_PROBES, _ROUND_NS = 40, 8, 50_000_000


class ClockServer:
    """Answers whatever it is sent with the time, and with nothing else."""

    def __init__(self, host: str, port: int = 0) -> None:
        self._listener = socket.create_server((host, port), backlog=_MOST_CONNECTIONS)
        self._listener.setblocking(False)
        self.address: tuple[str, int] = self._listener.getsockname()
        self._peers: list[socket.socket] = []
        self._open = True
        self._thread = threading.Thread(target=self._serve, name="clock server", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._open = False
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)  # wakes the thread
        self._thread.join(2)

    def close_sockets(self) -> None:
        """Also for a forked child, which must let go without disturbing its parent."""
        for sock in [self._listener, *self._peers]:
            sock.close()

    def _serve(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._listener, selectors.EVENT_READ, self._listener)
            while self._open:
                for key, _ in selector.select(1):
                    if key.data is self._listener:
                        self._accept(selector)
                    elif not self._answer(key.data) and key.data in self._peers:
                        self._drop(key.data, selector)
        self.close_sockets()

    def _accept(self, selector: selectors.BaseSelector) -> None:
        try:
            peer, _ = self._listener.accept()
            peer.setblocking(False)
            peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        except OSError:
            time.sleep(0.01)  # out of files, perhaps: do not spin
            return
        if len(self._peers) == _MOST_CONNECTIONS:
            self._drop(self._peers[0], selector)
        self._peers.append(peer)
        selector.register(peer, selectors.EVENT_READ, peer)

    def _answer(self, peer: socket.socket) -> bool:
        try:
            return bool(peer.recv(64)) and (
                peer.send(_TIME.pack(_MAGIC, time.perf_counter_ns())) == _TIME.size
            )
        except OSError:
            return False

    def _drop(self, peer: socket.socket, selector: selectors.BaseSelector) -> None:
        selector.unregister(peer)
        self._peers.remove(peer)
        peer.close()


def probe(address: tuple[str, int], clock: Clock, timeout_s: float) -> list[tuple[int, int, int]]:
    """One round of (sent, reference, received). Raises OSError if no clock answers."""
    rows: list[tuple[int, int, int]] = []
    with socket.create_connection(address, timeout_s) as sock:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        until = clock() + _ROUND_NS
        while len(rows) < _FEWEST_PROBES or (len(rows) < _PROBES and clock() < until):
            sent = clock()
            sock.send(b"?")
            answer = sock.recv(_TIME.size)
            received = clock()
            if len(answer) != _TIME.size or not answer.startswith(_MAGIC):
                raise OSError("what answers there is no actorbench clock")
            rows.append((sent, _TIME.unpack(answer)[1], received))
    return rows


def tightest(rows: list[tuple[int, int, int]]) -> tuple[int, int, int]:
    """The probe with the shortest round trip, whose offset is the surest."""
    return min(rows, key=lambda row: row[2] - row[0])
