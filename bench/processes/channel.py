"""JSON messages, one a line, between the supervisor, its fork servers and their members."""

import contextlib
import json
import socket
import threading
import time

import msgspec

from bench.processes.messages import AnyMessage, Beat, Message
from bench.store import codec

BEAT_S = 0.5
SILENCE_S = 6  # without a message for this long, a peer is stopped or cut off
_LONGEST_LINE = 16 << 20


class Channel:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(SILENCE_S)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.is_open = sock, True
        self.heard_s = time.monotonic()
        self._beaten_s = 0.0
        self._unread, self._lock = bytearray(), threading.Lock()

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, message: Message) -> bool:
        """False if the peer is gone. Reading finds that out too."""
        with self._lock, contextlib.suppress(OSError):
            self.sock.sendall(codec.encode(message).encode() + b"\n")
            return True
        return False

    def beat(self) -> None:
        if time.monotonic() - self._beaten_s >= BEAT_S:
            self._beaten_s = time.monotonic()
            self.send(Beat())

    def silent_s(self) -> float:
        return time.monotonic() - self.heard_s

    def read(self) -> list[Message]:
        """Call when the socket is readable. Its end, or anything but messages, clears `is_open`."""
        try:
            data = self.sock.recv(1 << 16)
            self._unread += data
            *lines, self._unread = self._unread.split(b"\n")
            messages = [msgspec.convert(json.loads(line), AnyMessage) for line in lines]
            self.is_open = bool(data) and len(self._unread) < _LONGEST_LINE
            self.heard_s = time.monotonic()
            return [message for message in messages if not isinstance(message, Beat)]
        except (OSError, ValueError, msgspec.ValidationError, RecursionError):
            self.is_open = False
            return []
