"""An observer's end of `tcp`."""

import contextlib
import os
import socket
from typing import Any

import numpy as np

from bench.errors import PeerLost
from bench.host.waiting import precise_waiter
from bench.wire.frames import HEADER, FrameReader
from bench.wire.handshake import ask_for_place, lost_agent
from bench.wire.layout import Buffer
from bench.wire.slots import Slots
from bench.wire.tcp_socket import LONGEST_READ, set_options

# Requests wait for `flush` up to this many bytes. More would cost more to copy than a send does.
_LONGEST_HOLD = 1 << 16
_CONNECT_S = 5
_pack, _HEADER_BYTES = HEADER.pack, HEADER.size


def _connect(address: Any, observer: int, timeout_s: float) -> tuple[socket.socket, int, int]:
    """Returns the socket, and the observer's place."""
    where, token = address
    try:
        with contextlib.ExitStack() as on_failure:
            sock = socket.create_connection(where, _CONNECT_S if timeout_s else None)
            on_failure.enter_context(sock)
            sock.settimeout(None)
            set_options(sock, timeout_s)
            place, _, connection, _ = ask_for_place(sock, token, observer)
            on_failure.pop_all()
    except OSError as error:
        raise lost_agent(error) from error
    return sock, place, connection


class TcpClient:
    def __init__(self, address: Any, observer: int, slots: Slots, timeout_s: float = 0) -> None:
        sock, self.place, self.connection = _connect(address, observer, timeout_s)
        self._sock, self._wait_precisely = sock, precise_waiter(sock.fileno())
        self._replies = np.zeros((slots.games, slots.answer_bytes), np.uint8)
        self._sizes, self._reply_bytes = [0] * slots.games, slots.reply_bytes
        reader = FrameReader(self._replies, self._sizes, slots.reply_bytes, slots.games == 1)
        self._reader = reader
        self._feed, self._read_bytes = reader.feed, min(reader.most_in_flight, LONGEST_READ)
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
