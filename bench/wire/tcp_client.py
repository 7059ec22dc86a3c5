"""An observer's end of `tcp`, with any number of games."""

import os

import numpy as np

from bench.errors import PeerLost
from bench.host.waiting import precise_waiter
from bench.wire.frames import (
    ECHOED_BYTES,
    HEADER,
    LONGEST_HOLD,
    LONGEST_READ,
    OK,
    BadFrame,
    FrameReader,
    PeerGaveUp,
)
from bench.wire.handshake import Joined, lost_agent, set_tcp_options
from bench.wire.layout import Buffer
from bench.wire.slots import Slots

_pack, _HEADER_BYTES = HEADER.pack, HEADER.size


class TcpClient:
    def __init__(self, joined: Joined, slots: Slots) -> None:
        self._sock, self.index, _, _ = joined
        set_tcp_options(self._sock, None)
        self._fd, self._wait_precisely = self._sock.fileno(), precise_waiter(self._sock.fileno())
        self._state_bytes, self._reply_bytes = slots.state_bytes, slots.reply_bytes
        replies = np.zeros((slots.games, slots.answer_bytes), np.uint8)
        counts, due = np.zeros((2, slots.games), np.int64)
        self._reader = FrameReader(replies, counts, due, slots.reply_bytes)
        self._replies, self._counts, self._due = (
            [row.data for row in replies],
            counts.data,
            due.data,
        )
        self._read_bytes = min(self._reader.most_in_flight, LONGEST_READ)
        self._inbox = memoryview(bytearray(self._read_bytes))  # for several games' replies
        self._held, self._full_frame = bytearray(), _HEADER_BYTES + slots.answer_bytes
        self._numbers = [0] * slots.games  # of each game's last request
        # With one game, nothing is held, and one read nearly always brings the whole reply.
        self._has_one_game, self._echo, self._lone_frame = slots.games == 1, b"", b""

    def send(self, game: int, states: bytes) -> None:
        self._numbers[game] = number = self._numbers[game] + 1
        header = _pack(game, len(states) // self._state_bytes, number, 0, OK)
        if self._has_one_game:
            self._echo = header[:ECHOED_BYTES]
        else:
            self._due[game] = number
            if len(self._held) + len(states) < LONGEST_HOLD:
                self._held += header
                self._held += states
                return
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
        data: bytes | memoryview
        try:
            if self._has_one_game:
                data = self._sock.recv(self._read_bytes)
                if len(data) == self._full_frame and data.startswith(self._echo):
                    self._lone_frame = data
                    return [0]
                self._lone_frame, self._due[0] = b"", self._numbers[0]
            else:
                data = self._inbox[: self._sock.recv_into(self._inbox)]
        except OSError as error:
            raise lost_agent(error) from None
        try:
            if data:
                return self._reader.feed(data)
        except PeerGaveUp as reason:
            raise PeerLost(str(reason)) from None
        except BadFrame as error:
            raise PeerLost(f"the agent sent an invalid reply: {error}") from None
        raise PeerLost("the agent closed its connection")

    def reply(self, game: int) -> Buffer:
        if self._lone_frame:
            return self._lone_frame[_HEADER_BYTES:]
        return self._replies[game][: self._counts[game] * self._reply_bytes]

    def close(self) -> None:
        self._sock.close()
