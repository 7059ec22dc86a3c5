"""`--transport shm`: states in shared-memory slots, announced over a Unix socket.

The memory is anonymous and the socket abstract, so both vanish with the last process.
"""

import mmap
import os
import secrets
import socket
from typing import Any

from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.serving.transports.frames import HEADER, FrameReader
from bench.serving.transports.protocol import Slots
from bench.serving.transports.stream import HELLO, WELCOME, StreamClient, StreamServer, lost_agent

_CACHE_LINE = 64
_pack = HEADER.pack


def _map_slots(fd: int, slots: Slots) -> list[memoryview]:
    """One observer's slots, in memory of its own."""
    size = slots.state_bytes * slots.most_states
    stride = -(-size // _CACHE_LINE) * _CACHE_LINE
    os.ftruncate(fd, stride * slots.games)
    memory = memoryview(mmap.mmap(fd, stride * slots.games))
    return [memory[game * stride : game * stride + size] for game in range(slots.games)]


class ShmServer(StreamServer):
    def __init__(self, slots: Slots, clock: Clock) -> None:
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(f"\0actorbench-{secrets.token_hex(8)}")
        listener.listen(1024)
        super().__init__(listener, slots, clock)

    def welcome(self, sock: socket.socket, observer: int) -> FrameReader:
        slots, fd = self._slots, os.memfd_create("actorbench")
        try:
            views = _map_slots(fd, slots)
            socket.send_fds(sock, [WELCOME], [fd])
        finally:
            os.close(fd)
        return FrameReader(slots.games, slots.state_bytes, slots.most_states, views)


class ShmClient(StreamClient):
    def __init__(self, address: Any, observer: int, slots: Slots) -> None:
        where, token = address
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(where)
            sock.sendall(HELLO.pack(token, observer))
            _, fds, _, _ = socket.recv_fds(sock, 1, 1)
        except OSError as error:
            raise lost_agent(error) from None
        if not fds:
            raise PeerLost("the agent refused the connection")
        self._views = _map_slots(fds[0], slots)
        os.close(fds[0])
        super().__init__(sock, slots)

    def send(self, game: int, states: bytes) -> None:
        size = len(states)
        self._views[game][:size] = states
        try:
            self._sock.sendall(_pack(game, size))
        except OSError as error:
            raise lost_agent(error) from None
