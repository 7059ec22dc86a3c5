"""`--transport tcp`: states inside the frames, on one host or across several."""

import os
import socket
from typing import Any

from bench.errors import PeerLost
from bench.host.clock import Clock
from bench.serving.transports.frames import HEADER, FrameReader
from bench.serving.transports.protocol import Slots
from bench.serving.transports.stream import HELLO, WELCOME, StreamClient, StreamServer, lost_agent

_pack = HEADER.pack


class TcpServer(StreamServer):
    def __init__(self, host: str, slots: Slots, clock: Clock) -> None:
        super().__init__(socket.create_server((host, 0), backlog=1024), slots, clock)

    def welcome(self, sock: socket.socket, observer: int) -> FrameReader:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.send(WELCOME)
        return FrameReader(self._slots.games, self._slots.state_bytes, self._slots.most_states)


class TcpClient(StreamClient):
    def __init__(self, address: Any, observer: int, slots: Slots) -> None:
        where, token = address
        try:
            sock = socket.create_connection(where)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            sock.sendall(HELLO.pack(token, observer))
            if sock.recv(1) != WELCOME:
                raise PeerLost("the agent refused the connection")
        except OSError as error:
            raise lost_agent(error) from None
        super().__init__(sock, slots)
        self._fd = sock.fileno()

    def send(self, game: int, states: bytes) -> None:
        header = _pack(game, len(states))
        try:
            written = os.writev(self._fd, (header, states))
            if written < HEADER.size + len(states):  # a signal came between
                self._sock.sendall((header + states)[written:])
        except OSError as error:
            raise lost_agent(error) from None
