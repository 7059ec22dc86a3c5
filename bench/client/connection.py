"""A client's connection: it takes a slot at its first request, and says why a request failed."""

import os
import time
from dataclasses import dataclass
from time import perf_counter_ns

from bench.environments.adapter import EnvAdapter
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed
from bench.host import network
from bench.store.server_recording import RecordingSettings, RequestRecorder, shared_recorder
from bench.wire.handshake import ANY_INDEX, Address, Full, Refused, join
from bench.wire.layout import Buffer, Signature
from bench.wire.shm_client import ShmClient
from bench.wire.slots import Slots
from bench.wire.tcp_client import TcpClient

# Between tries to join. The agent may not yet have seen that another client has left.
_PAUSES_S = (0.002, 0.01, 0.05, 0.1, 0.3)
# Clients join between batches, which may take `timeout_s`. Past that, the server's supervisor needs
# this long to notice, and to tell them what went wrong.
_JOIN_MARGIN_S = 8


@dataclass(frozen=True, repr=False)
class ConnectionInfo:
    """All that a client needs. Whoever has the token in an address may use the model."""

    addresses: tuple[Address, ...]  # to try in order
    host_id: str  # the server's `network.host_id()`
    slots: Slots
    signature: Signature
    adapter: EnvAdapter | None
    timeout_s: float
    record: RecordingSettings | None


class Connection:
    """Used by one thread at a time."""

    def __init__(self, info: ConnectionInfo) -> None:
        self._info, self._version = info, 0
        self._state_bytes = info.slots.state_bytes
        self._addresses = list(info.addresses)
        self._end: ShmClient | TcpClient | None = None
        self._recorder: RequestRecorder | None = None
        self._failure: str | None = None  # the server's, which is final

    def exchange(self, states: bytes) -> Buffer:
        """A request is never sent twice."""
        end, recorder = self._end or self._join(), self._recorder
        sent_ns = perf_counter_ns() if recorder else 0
        try:
            reply, self._version = end.exchange(states)
        except BaseException as error:
            self.close()  # or after a Ctrl-C, the next request would find its slot busy
            if not isinstance(error, PeerLost):
                raise
            loss = str(error)
        else:
            if recorder:
                count = len(states) // self._state_bytes
                recorder.add(end.index, end.connection, sent_ns, perf_counter_ns(), count)
            return reply
        self._join()  # if the server has failed or is closed, this raises the cause
        raise RunFailed(f"this request was lost, but the server still answers: {loss}")

    def version(self) -> int:
        """Of the weights behind the last reply."""
        return self._version

    def close(self) -> None:
        end, self._end = self._end, None
        if end:
            end.close()
        if self._recorder:
            self._recorder.flush()

    __del__ = close

    def _join(self) -> ShmClient | TcpClient:
        # No variable here keeps an error. With its traceback that would be a cycle, and hold the
        # caller's other clients in their slots until the next garbage collection.
        if self._failure:
            raise RunFailed(self._failure)
        pauses_s = list(_PAUSES_S)
        while not self._end:
            try:
                self._end = self._connect()
            except PeerLost as error:
                if isinstance(error, Refused) and not isinstance(error, Full):
                    self._failure = str(error)
                if self._failure or _is_unanswered(error) or not pauses_s:
                    raise self._explained(error) from None
                time.sleep(pauses_s.pop(0))
        if record := self._info.record:
            is_remote = self._info.host_id != network.host_id()
            remote_host = self._addresses[0].where[0] if is_remote else None
            self._recorder = shared_recorder(record, remote_host, os.getpid())
        return self._end

    def _connect(self) -> ShmClient | TcpClient:
        """The address that answers becomes the only one."""
        info, untried = self._info, list(self._addresses)
        while True:
            address = untried.pop(0)
            try:
                joined = join(address, ANY_INDEX, info.timeout_s + _JOIN_MARGIN_S)
            except PeerLost as error:
                if not (untried and _is_unanswered(error)):
                    raise
            else:
                self._addresses = [address]
                if isinstance(address.where, str):
                    return ShmClient(joined, info.slots)
                return TcpClient(joined, info.slots, info.timeout_s)

    def _explained(self, error: PeerLost) -> BenchError:
        info = self._info
        if isinstance(error, Full):
            return BadInput(
                f"the server's {info.slots.count:,} slot(s) for clients are all taken; there are "
                "observers x in_flight of them, so raise either, or close() or drop a client that "
                "you no longer need"
            )
        if isinstance(error, Refused):
            return RunFailed(str(error))
        ports = [where for where, _ in self._addresses if not isinstance(where, str)]
        is_local = not ports or network.is_loopback(ports[0][0])
        if is_local and info.host_id != network.host_id():
            return BadInput(
                "the server is on another host or in another container, and listens only there; "
                "start it with address= set to an address that this host can reach"
            )
        if isinstance(error.__cause__, ConnectionRefusedError):
            return ServerClosed(
                "the server is gone: it was closed or killed, or its program has ended"
            )
        where = "" if is_local else " at " + " or ".join(f"{host}:{port}" for host, port in ports)
        return RunFailed(f"lost the server{where}: {error}")


def _is_unanswered(error: PeerLost) -> bool:
    """Whether nothing listens there. A reset shows that something did, and is just ending."""
    cause = error.__cause__
    return bool(cause) and not isinstance(cause, ConnectionResetError | BrokenPipeError)
