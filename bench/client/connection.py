"""A client's connection: it takes a slot at its first request, and says why a request failed."""

import os
import socket
import threading
import time
from dataclasses import dataclass
from time import perf_counter_ns
from typing import ClassVar

from bench.client.codec import Codec
from bench.client.greeting import SEAL_BYTES, Greeting, unseal
from bench.client.turns import Request
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed
from bench.host import network
from bench.host.clock import clock_host
from bench.wire.handshake import ANY_INDEX, Address, Described, Full, Joined, NoModel, Refused, join
from bench.wire.link import Link, ModelRemoved, ShmLink, TcpLink

# Between tries to join. The agent may not yet have seen that another client has left.
_PAUSES_S = (0.002, 0.01, 0.05, 0.1, 0.3)
# A full server answers between two batches, which may take `timeout_s`. Past that, its supervisor
# needs this long to notice, and to say what went wrong.
_JOIN_MARGIN_S = 8


@dataclass(frozen=True, repr=False)
class ConnectionInfo:
    """How to reach a server. Whoever has the token in an address may use its models."""

    addresses: tuple[Address, ...]  # to try in order
    key: bytes  # of the seals on its descriptions
    host_id: str  # the server's `network.host_id()`
    timeout_s: float
    is_recorded: bool
    is_trusted: ClassVar[bool] = True  # to name any class in a description

    def connection(self, name: str, sealed: bytes | None) -> "Connection":
        return Connection(self, name, sealed)


class _Model:
    """A model as it was last described."""

    def __init__(self, sealed: bytes, info: ConnectionInfo) -> None:
        described = unseal(sealed, info.key, info.is_trusted)
        self.sealed, self.slots = sealed, described.slots
        self.codec = Codec(described.signature, described.slots.most_states, described.adapter)


class Connection:
    """To one model. Only `look_up` may be called while another thread has a request under way."""

    def __init__(self, info: ConnectionInfo, name: str, sealed: bytes | None) -> None:
        """Without a description, it asks the server for one."""
        self.info, self.name, self._addresses = info, name, list(info.addresses)
        self._joined: tuple[Link, Codec] | None = None
        self._failure = ""  # the last that the server told of
        if sealed:
            self._learn(sealed)
        elif error := self.look_up():
            raise type(error)(*error.args)

    @property
    def sealed(self) -> bytes:
        return self._model.sealed

    def send(self, request: Request, deadline_ns: int | None) -> None:
        joined = self._joined
        if request.loss:
            self._explain_loss(request, deadline_ns)
        elif joined is None:
            request.outcome = self._join(deadline_ns)
        elif request.codec is joined[1]:
            joined[0].send(request, deadline_ns)
        elif joined[1] is not self.codec:  # that model has been replaced
            self.close()
        elif request.codec.state == self.codec.state and self._has_room_for(request):
            request.codec = self.codec
        else:
            request.outcome = BadInput(
                f"the model {self.name!r} was replaced by one that takes other states: up to "
                f"{self.codec.max_states:,} of {self.codec.state.describe()}"
            )

    def receive(self, request: Request, deadline_ns: int | None) -> None:
        """A request that may have run is never sent again."""
        joined = self._joined
        if request.loss or not joined or joined[0] is not request.link:
            request.is_sent = False
            return
        try:
            joined[0].receive(request, deadline_ns)
        except ModelRemoved:
            self.close()  # it goes to the model that now has this name, if there is one
        except PeerLost as error:
            request.loss = str(error)

    def join(self) -> None:
        """Take a slot now, and not at the first request."""
        if error := self._join(None):
            raise error

    def look_up(self) -> BenchError | None:
        """Learn how the model is now, or return why that failed."""
        return self._join(None, wants_slot=False)

    def has_ended(self) -> bool:
        return not self._joined or self._joined[0].has_ended()

    def close(self) -> None:
        joined, self._joined = self._joined, None
        if joined:
            joined[0].close()

    def _has_room_for(self, request: Request) -> bool:
        return len(request.states) <= self.codec.max_states * self.codec.state_bytes

    def _learn(self, sealed: bytes) -> None:
        model = _Model(sealed, self.info)
        self._model, self.codec = model, model.codec

    def _explain_loss(self, request: Request, deadline_ns: int | None) -> None:
        self.close()
        error = self._join(deadline_ns)  # if the server has failed or is closed, this is the cause
        if error or self._joined:
            text = f"this request was lost, but the server still answers: {request.loss}"
            request.outcome = error or RunFailed(text)

    def _join(self, deadline_ns: int | None, wants_slot: bool = True) -> BenchError | None:
        """Returns why it cannot. At the deadline it returns None, and has not joined."""
        # No error is kept with its traceback. That would be a cycle, and hold the caller's other
        # clients in their slots until the next garbage collection.
        pauses_s, usual_s = list(_PAUSES_S), self.info.timeout_s + _JOIN_MARGIN_S

        def left_s() -> float:
            return usual_s if deadline_ns is None else (deadline_ns - perf_counter_ns()) / 1e9

        while (timeout_s := min(left_s(), usual_s)) > 0:
            try:
                if wants_slot:
                    self._take_slot(self._model, timeout_s)
                else:
                    self._connect(b"", timeout_s)
                return None
            except Described as answer:
                if not (hasattr(self, "_model") and answer.description == self.sealed):
                    self._learn(answer.description)
                if not wants_slot:
                    return None
            except PeerLost as error:
                if isinstance(error.__cause__, TimeoutError) and left_s() <= 0:
                    return None
                is_final = isinstance(error, Refused) and not isinstance(error, Full)
                if is_final or _is_unanswered(error) or not pauses_s:
                    return self._explained(error)
                time.sleep(max(min(pauses_s.pop(0), left_s()), 0))
        return None

    def _take_slot(self, model: _Model, timeout_s: float) -> None:
        info, joined = self.info, self._connect(model.sealed[:SEAL_BYTES], timeout_s)
        try:
            link: Link
            if joined.sock.family == socket.AF_UNIX:
                link = ShmLink(joined, model.slots, info.is_recorded)
            else:
                link = TcpLink(joined, model.slots, info.is_recorded, info.timeout_s)
        except BaseException:
            joined.sock.close()  # the traceback would keep it, and its slot
            raise
        self._joined = link, model.codec

    def _connect(self, seal: bytes, timeout_s: float) -> Joined:
        """The address that answers becomes the only one."""
        greeting = Greeting(
            model=self.name,
            seal=seal,
            host=socket.gethostname(),
            clock_host=clock_host(),
            pid=os.getpid(),
            thread=threading.get_native_id(),
        ).encode()
        untried = list(self._addresses)
        while True:
            address = untried.pop(0)
            try:
                joined = join(address, ANY_INDEX, timeout_s, greeting)
            except PeerLost as error:
                if not (untried and _is_unanswered(error)):
                    raise
            else:
                self._addresses = [address]
                return joined

    def _explained(self, error: PeerLost) -> BenchError:
        if isinstance(error, Full | NoModel):
            return BadInput(str(error))
        if isinstance(error, Refused):
            self._failure = str(error)
            return RunFailed(str(error))
        ports = [where for where, _ in self._addresses if not isinstance(where, str)]
        is_local = not ports or network.is_loopback(ports[0][0])
        if is_local and self.info.host_id != network.host_id():
            return BadInput(
                "the server is on another host or in another container, and listens only there; "
                "start it with address= set to an address that this host can reach"
            )
        if isinstance(error.__cause__, ConnectionRefusedError):
            text = "the server is gone: it was closed or killed, or its program has ended"
            return ServerClosed(f"{text}. Before that, {self._failure}" if self._failure else text)
        where = "" if is_local else " at " + " or ".join(f"{host}:{port}" for host, port in ports)
        return RunFailed(f"lost the server{where}: {error}")


def _is_unanswered(error: PeerLost) -> bool:
    """Whether nothing listens there. A reset shows that something did, and is just ending."""
    cause = error.__cause__
    return bool(cause) and not isinstance(cause, ConnectionResetError | BrokenPipeError)
