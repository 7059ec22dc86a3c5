"""Who may call the web front, and how many at once."""

import asyncio
import contextlib
import hmac
import ipaddress
import os
from collections.abc import Iterator, Mapping
from http import HTTPStatus
from urllib.parse import urlsplit

from aiohttp import web

from bench.client.connect import TOKEN
from bench.errors import BadInput
from bench.serve.backend import ServeOptions

FEWEST_CONNECTIONS = 1024
_SCHEMES = ("bearer", "api-key")
_FULL = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\nRetry-After: 1\r\n"
    b'Connection: close\r\n\r\n{"error": "the server has its limit of connections"}'
)
_LINGER_S = 0.5  # closing at once would reset the connection before the refusal is read


class Refused(Exception):
    def __init__(self, status: HTTPStatus, text: str) -> None:
        super().__init__(text)
        self.status = status


def read_token(options: ServeOptions) -> str:
    token = os.environ.get(TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()) or " " in token:
        raise BadInput(f"{TOKEN} must be one word of ASCII")
    if not (token or options.is_on_loopback):
        raise BadInput(
            f"other hosts can reach {options.host}, so the server needs a token: "
            f"export {TOKEN}=$(openssl rand -hex 16), and give clients the same"
        )
    return token


def check_caller(headers: Mapping[str, str], token: str, own_host: str) -> None:
    """Raises `Refused` for a web page, and for a caller without the token."""
    host, origin = headers.get("Host", ""), headers.get("Origin")
    is_of_a_page = headers.get("Sec-Fetch-Site", "none") != "none"
    if is_of_a_page or (origin is not None and origin.partition("://")[2] != host):
        raise Refused(HTTPStatus.FORBIDDEN, "a web page may not call this server")
    if token:
        scheme, _, given = headers.get("Authorization", "").partition(" ")
        is_right = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
        if not (is_right and scheme.lower() in _SCHEMES):
            raise Refused(HTTPStatus.UNAUTHORIZED, "send the token, as Authorization: Bearer TOKEN")
    elif not _names_loopback(host, own_host):  # a page can point a name of its own at loopback
        raise Refused(
            HTTPStatus.FORBIDDEN, f"without {TOKEN}, the server must be called as localhost"
        )


def _names_loopback(authority: str, own_host: str) -> bool:
    try:
        name = urlsplit(f"//{authority}").hostname or ""
        return name in ("localhost", own_host.lower()) or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


class ConnectionLimit:
    """Makes the protocol of each new connection.

    At the limit, an idle connection makes room: first one that has never sent a valid request. If
    all are in use, the new one is refused.
    """

    def __init__(self, server: web.Server, most: int) -> None:
        self._server, self._most = server, most
        self._silent: dict[web.RequestHandler, None] = {}  # both have the oldest first
        self._idle: dict[web.RequestHandler, None] = {}

    def __call__(self) -> asyncio.Protocol:
        is_full = len(self._server.connections) >= self._most
        if is_full or len(self._silent) + len(self._idle) >= 2 * self._most:
            self._silent, self._idle = (
                {each: None for each in known if each.transport}
                for known in (self._silent, self._idle)
            )
        if is_full:
            if not (known := self._silent or self._idle):
                return _Refusal()
            oldest = next(iter(known))
            del known[oldest]
            oldest.force_close()
        handler = self._server()
        self._silent[handler] = None
        return handler

    @contextlib.contextmanager
    def using(self, request: web.BaseRequest) -> Iterator[None]:
        """For as long as a valid request is handled."""
        self._silent.pop(request.protocol, None)
        self._idle.pop(request.protocol, None)
        try:
            yield
        finally:
            self._idle[request.protocol] = None


class _Refusal(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        assert isinstance(transport, asyncio.Transport)
        transport.write(_FULL)
        transport.write_eof()
        asyncio.get_running_loop().call_later(_LINGER_S, transport.abort)
