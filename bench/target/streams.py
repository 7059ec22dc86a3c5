"""HTTP and WebSocket as streams of bytes with one request at a time. No I/O."""

import re
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Protocol

import httptools
from websockets.client import ClientProtocol
from websockets.exceptions import InvalidStatus, PayloadTooBig
from websockets.frames import DATA_OPCODES, Frame, Opcode
from websockets.http11 import Response
from websockets.protocol import State
from websockets.uri import parse_uri

from bench.errors import in_one_line
from bench.plan.target import Target
from bench.store.tables import FailureKind
from bench.version import VERSION

_LONGEST_METADATA = 1 << 20


class Failed(Exception):
    """Why a request has no answer. `status` is HTTP's, if that was the cause."""

    def __init__(self, kind: FailureKind, text: str, status: int = 0) -> None:
        super().__init__(text)
        self.kind, self.status = kind, status


@dataclass
class Reply:
    body: bytes = b""
    status: int = HTTPStatus.OK
    headers: dict[str, str] = field(default_factory=dict)  # in lower case


class Stream(Protocol):
    @property
    def is_reusable(self) -> bool:
        """Whether it can take another request."""

    def send(self, message: bytes) -> None: ...

    def feed(self, data: bytes) -> Reply | None:
        """Takes what was read, or nothing at its end. Raises `Failed`."""

    def take_output(self) -> bytes: ...

    def close(self) -> None: ...


def http_message(
    method: str, path: str, target: Target, headers: dict[str, str], body: bytes = b""
) -> bytes:
    headers = {"Host": target.authority, "User-Agent": f"actorbench/{VERSION}"} | headers
    if body:
        headers["Content-Length"] = str(len(body))
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{method} {path} HTTP/1.1\r\n{lines}\r\n".encode() + body


def bad_status(status: int, text: str) -> Failed:
    return Failed("status", f"status {status}: {text}".rstrip(": "), status)


def _oversized(most_bytes: int) -> Failed:
    return Failed("malformed", f"the reply is longer than {most_bytes:,} bytes")


class HttpStream:
    """The methods that start with `on_` are httptools' callbacks."""

    def __init__(self, most_bytes: int) -> None:
        self._most_bytes, self._parser = most_bytes, httptools.HttpResponseParser(self)
        self._output, self.is_reusable = b"", True
        self._reply, self._parts, self._read_bytes = Reply(), list[bytes](), 0
        self._complete: list[Reply] = []
        self._ends_at_close = False

    def send(self, message: bytes) -> None:
        self._output, self._read_bytes = message, 0

    def feed(self, data: bytes) -> Reply | None:
        if not data:
            self.is_reusable = False
            if not self._ends_at_close:
                raise Failed("closed", "the server closed the connection")
            return Reply(b"".join(self._parts), self._reply.status, self._reply.headers)
        self._read_bytes += len(data)
        if self._read_bytes > self._most_bytes:
            raise _oversized(self._most_bytes)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade) as error:
            raise Failed("malformed", f"the reply is not HTTP ({error})") from None
        if len(self._complete) > 1:
            raise Failed("malformed", "one request got two replies")
        return self._complete.pop() if self._complete else None

    def take_output(self) -> bytes:
        output, self._output = self._output, b""
        return output

    def close(self) -> None:
        pass

    def on_header(self, name: bytes, value: bytes) -> None:
        self._reply.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._reply.status = self._parser.get_status_code()
        self._ends_at_close = self._reply.headers.keys().isdisjoint(
            ("content-length", "transfer-encoding")
        )

    def on_body(self, part: bytes) -> None:
        self._parts.append(part)

    def on_message_complete(self) -> None:
        reply, reply.body = self._reply, b"".join(self._parts)
        self._reply, self._parts, self._ends_at_close = Reply(), [], False
        if reply.status >= HTTPStatus.OK:  # and no "100 Continue"
            self._complete.append(reply)
            self.is_reusable = self._parser.should_keep_alive()


class WebSocketStream:
    """A request waits for the handshake, and for the metadata that openpi's servers send first."""

    def __init__(self, target: Target, headers: dict[str, str], most_bytes: int) -> None:
        self._most_bytes = max(most_bytes, _LONGEST_METADATA)
        self._protocol = ClientProtocol(parse_uri(target.url), max_size=self._most_bytes)
        handshake = self._protocol.connect()
        handshake.headers.update(headers | {"User-Agent": f"actorbench/{VERSION}"})
        self._protocol.send_request(handshake)
        self._has_metadata, self._held = False, b""
        self._fragments, self._is_text = bytearray(), False

    @property
    def is_reusable(self) -> bool:
        return self._protocol.state in (State.CONNECTING, State.OPEN)

    def send(self, message: bytes) -> None:
        if self._has_metadata:
            self._protocol.send_binary(message)
        else:
            self._held = message

    def feed(self, data: bytes) -> Reply | None:
        protocol = self._protocol
        protocol.receive_data(data) if data else protocol.receive_eof()
        messages = [each for event in protocol.events_received() for each in self._take(event)]
        if messages and not self._has_metadata and self.is_reusable:
            self._has_metadata = True
            if messages[1:]:
                raise Failed("malformed", "a reply came before its request")
            self.send(self._held)
        elif len(messages) > 1:
            raise Failed("malformed", "one request got two replies")
        elif messages and self._has_metadata:
            return Reply(messages[0])
        elif not (data and self.is_reusable) or protocol.handshake_exc:
            raise self._why_it_ended()
        return None

    def take_output(self) -> bytes:
        return b"".join(self._protocol.data_to_send())

    def close(self) -> None:
        if self._protocol.state is State.OPEN:
            self._protocol.send_close(1000)

    def _take(self, event: Frame | Response | object) -> list[bytes]:
        """The message that this event completes, if any."""
        if not (isinstance(event, Frame) and event.opcode in DATA_OPCODES):
            return []
        if event.opcode is not Opcode.CONT:
            self._fragments, self._is_text = bytearray(), event.opcode is Opcode.TEXT
        self._fragments += event.data
        if event.fin and self._is_text:
            raise Failed("error", self._fragments.decode(errors="replace"))
        return [bytes(self._fragments)] if event.fin else []

    def _why_it_ended(self) -> Failed:
        protocol = self._protocol
        if isinstance(refusal := protocol.handshake_exc, InvalidStatus):
            text = bytes(refusal.response.body).decode(errors="replace")
            return bad_status(refusal.response.status_code, text)
        if isinstance(protocol.parser_exc, PayloadTooBig):
            return _oversized(self._most_bytes)
        if closing := protocol.close_rcvd:
            return Failed("closed", f"the server closed the connection with {closing}")
        problem = protocol.handshake_exc or protocol.parser_exc
        if problem and not isinstance(problem.__cause__ or problem, EOFError):
            return Failed("malformed", f"the server speaks no WebSocket ({in_one_line(problem)})")
        return Failed("closed", "the server closed the connection")


def server_timing_ms(reply: Reply) -> float | None:
    """From HTTP's `Server-Timing` header, the longest of its durations."""
    durations = re.findall(r";\s*dur=(\d+(?:\.\d+)?)", reply.headers.get("server-timing", ""))
    return max(map(float, durations), default=None)
