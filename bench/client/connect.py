"""`bench.connect`: a client of `actorbench serve`, which finds its server again after a restart."""

import contextlib
import http.client
import os
from dataclasses import dataclass
from time import perf_counter_ns
from typing import ClassVar
from urllib.parse import urlsplit

import msgspec

from bench.client.client import Client, checked_name
from bench.client.connection import Connection, ConnectionInfo
from bench.client.greeting import DEFAULT_MODEL
from bench.client.turns import Request
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed, in_one_line
from bench.host import network
from bench.host.tracebacks import reraise_if_users
from bench.version import VERSION
from bench.wire.handshake import Address, Full

TOKEN = "ACTORBENCH_TOKEN"  # the variable of the environment, for the server and its clients
WIRE_INFO_PATH = "/actorbench/connect"
_ASKING_S, _LONGEST_INFO = 10, 1 << 16
_MAY_HAVE_RESTARTED_NS = 200_000_000


class WireInfo(msgspec.Struct, frozen=True, kw_only=True):
    """What a server says at `WIRE_INFO_PATH`: how to reach its own wire."""

    version: str
    name: str  # of its model
    where: int | str  # a TCP port of the same host, or the name of a Unix socket
    token: bytes
    key: bytes
    host_id: str
    timeout_s: float
    is_recorded: bool


def connect(address: str, model: str = DEFAULT_MODEL) -> Client:
    """An `infer` for the server that `actorbench serve` runs at "HOST:PORT".

    While that server is away, calls raise `RunFailed`. Once it is back, they work again.
    """
    info = _fetch_wire_info(str(address), _ASKING_S)
    return Client(info, DEFAULT_MODEL if checked_name(model) == info.model else model)


@dataclass(frozen=True, repr=False)
class _ServedInfo(ConnectionInfo):
    web_address: str
    model: str
    is_trusted: ClassVar[bool] = False

    def connection(self, name: str, sealed: bytes | None) -> Connection:
        return _Rejoining(self, name, sealed)


class _Rejoining(Connection):
    info: _ServedInfo
    _sent_ns = 0

    def send(self, request: Request, deadline_ns: int | None) -> None:
        """After a pause, it first looks whether the server is still the same."""
        now_ns = perf_counter_ns()
        is_new = now_ns - self._sent_ns > _MAY_HAVE_RESTARTED_NS and not request.link
        if is_new and self.has_ended():
            self.close()
        self._sent_ns = now_ns
        Connection.send(self, request, deadline_ns)

    def _join(self, deadline_ns: int | None, wants_slot: bool = True) -> BenchError | None:
        if not (error := super()._join(deadline_ns, wants_slot)):
            return None
        left_s = _ASKING_S if deadline_ns is None else (deadline_ns - perf_counter_ns()) / 1e9
        try:
            info = _fetch_wire_info(self.info.web_address, min(max(left_s, 0.001), _ASKING_S))
        except BenchError as away:
            cause = f" Before that, {self._failure}" if self._failure else ""
            return type(away)(f"{away}.{cause}" if cause else str(away))
        if info.key != self.info.key:
            self.info, self._addresses, self._failure = info, list(info.addresses), ""
            error = super()._join(deadline_ns, wants_slot)
        return RunFailed(*error.args) if isinstance(error, ServerClosed) else error

    def _explained(self, error: PeerLost) -> BenchError:
        if isinstance(error, Full):
            return RunFailed(
                "the server has no slot for another client; close one that you no longer need, or "
                "start it with a larger --observers"
            )
        return super()._explained(error)


def _fetch_wire_info(address: str, timeout_s: float) -> _ServedInfo:
    parts = urlsplit(address if "://" in address else f"http://{address}")
    try:
        if not (parts.scheme in ("http", "https") and parts.hostname) or "@" in address:
            raise ValueError
        host, port = parts.hostname, parts.port
    except ValueError:
        raise BadInput(f'the address must be "HOST:PORT", and a token goes in {TOKEN}') from None
    kind = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    token = os.environ.get(TOKEN, "").strip()
    if not (token.isascii() and token.isprintable()):
        raise BadInput(f"{TOKEN} must be one line of ASCII")
    try:
        with contextlib.closing(kind(host, port, timeout=timeout_s)) as web:
            web.request(
                "GET", WIRE_INFO_PATH, headers={"Authorization": f"Bearer {token}"} if token else {}
            )
            reply = web.getresponse()
            body = reply.read(_LONGEST_INFO)
    except (OSError, http.client.HTTPException) as error:
        reraise_if_users(error)
        raise RunFailed(
            f"no server answers at {address} ({in_one_line(error)}); calls work once "
            "`actorbench serve` runs there"
        ) from None
    if reply.status == http.HTTPStatus.UNAUTHORIZED:
        what = f"refuses the token in {TOKEN}" if token else f"wants a token; set {TOKEN}"
        raise BadInput(f"the server at {address} {what}")
    try:
        wire = msgspec.json.decode(body, type=WireInfo)
    except msgspec.DecodeError:
        said = " ".join(body[:200].decode(errors="replace").split())
        raise RunFailed(
            f"what answers at {address} is busy, or is not ours (status {reply.status}: {said})"
        ) from None
    if wire.version != VERSION:
        raise BadInput(
            f"the server at {address} is actorbench {wire.version}, and this is {VERSION}; their "
            "wires may differ, so install the same"
        )
    if isinstance(wire.where, str) and wire.host_id != network.host_id():
        raise BadInput(
            f"the server at {address} is on another host or in another container, and its own "
            "wire is shared memory; start it with --transport tcp and an --address that this "
            "host can reach"
        )
    where = wire.where if isinstance(wire.where, str) else (host, wire.where)
    return _ServedInfo(
        (Address(where, wire.token),),
        wire.key,
        network.host_id(),  # whatever address led here leads to its wire too
        wire.timeout_s,
        wire.is_recorded,
        address,
        wire.name,
    )
