"""Typed messages on a socket, between any two of our processes. Nothing is unpickled.

A message is the lengths of two parts, then JSON, and then the bytes to which the JSON refers. The
text is left to the standard library, which keeps file names that are not valid UTF-8.
"""

import json
import socket
import struct
import threading
import time
from typing import Any

import msgspec

from bench.host.shared_file import SharedFile
from bench.host.tracebacks import reraise_if_users
from bench.processes.messages import AnyMessage, Beat, Message

BEAT_S = 0.5
SILENCE_S = 6  # without a message for this long, a peer is stopped or cut off
_LENGTHS = struct.Struct("<QQ")
_BYTES_AT = "\0bytes"  # the key of a JSON object that stands for bytes, and says where they are
_FILE = "\0file"  # and of one that stands for the next descriptor that a Unix socket brought
_LONGEST_READ, _MOST_FILES = 1 << 18, 4


class Channel:
    """A send that takes longer than `timeout_s` fails. With None, a watchdog is the deadline."""

    def __init__(self, sock: socket.socket, timeout_s: float | None = SILENCE_S) -> None:
        sock.settimeout(timeout_s)
        if sock.family == socket.AF_INET:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.is_open = sock, True
        self.heard_s = time.monotonic()
        self._beaten_s = 0.0
        self._unread, self._lock = bytearray(), threading.Lock()
        self._files: list[SharedFile] = []  # that came ahead of their messages' ends

    def fileno(self) -> int:
        return self.sock.fileno()

    def send(self, message: Message) -> bool:
        """False if the peer is gone. Reading finds that out too."""
        (first, *others), fds = _encode(message)
        try:
            with self._lock:
                sent = socket.send_fds(self.sock, [first], fds) if fds else 0
                for part in (first[sent:], *others):
                    self.sock.sendall(part)
        except OSError as error:
            reraise_if_users(error)
            return False
        return True

    def beat(self) -> None:
        if time.monotonic() - self._beaten_s >= BEAT_S:
            self._beaten_s = time.monotonic()
            self.send(Beat())

    def silent_s(self) -> float:
        return time.monotonic() - self.heard_s

    def read(self) -> list[Message]:
        """Call when the socket is readable. Its end, or anything but messages, clears `is_open`."""
        messages = []
        try:
            data, fds, _, _ = socket.recv_fds(self.sock, _LONGEST_READ, _MOST_FILES)
            self._files += map(SharedFile, fds)
            self._unread += data
            while message := self._take_message():
                messages.append(message)
            self.is_open, self.heard_s = bool(data), time.monotonic()
        except OSError as error:
            reraise_if_users(error)
            self.is_open = False
        except (ValueError, IndexError, msgspec.ValidationError, RecursionError):
            self.is_open = False
        return [message for message in messages if not isinstance(message, Beat)]

    def _take_message(self) -> Message | None:
        if len(self._unread) < _LENGTHS.size:
            return None
        text_bytes, binary_bytes = _LENGTHS.unpack_from(self._unread)
        text_end = _LENGTHS.size + text_bytes
        if len(self._unread) < text_end + binary_bytes:
            return None
        whole, self._unread = memoryview(self._unread), self._unread[text_end + binary_bytes :]

        def with_bytes(content: dict[str, Any]) -> Any:
            if _FILE in content:
                return self._files.pop(0)
            where = content.get(_BYTES_AT)
            return bytes(whole[text_end:][slice(*where)]) if where else content

        text = bytes(whole[_LENGTHS.size : text_end])
        message: Message = convert(json.loads(text, object_hook=with_bytes), AnyMessage)
        return message


def convert(content: Any, kind: Any) -> Any:
    """Check a part of a message against a type, and build that type."""
    return msgspec.convert(content, kind, builtin_types=[bytes])


def _encode(message: Message) -> tuple[list[bytes], list[int]]:
    """The message's parts, and the descriptors that go with it."""
    binary: list[bytes] = []
    fds: list[int] = []

    def refer_to(data: bytes) -> dict[str, list[int]]:
        start = sum(map(len, binary))
        binary.append(data)
        return {_BYTES_AT: [start, start + len(data)]}

    def as_builtin(value: Any) -> Any:
        if not isinstance(value, SharedFile):
            return value.item()  # one of NumPy's numbers
        fds.append(value.fd)
        return {_FILE: True}

    content = msgspec.to_builtins(message, builtin_types=[bytes], enc_hook=as_builtin)
    text = json.dumps(content, default=refer_to).encode()
    return [_LENGTHS.pack(len(text), sum(map(len, binary))) + text, *binary], fds
