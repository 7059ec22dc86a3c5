"""A client's connection: it takes a place at its first request, and says why a request failed."""

import os
import time
from time import perf_counter_ns

from bench.client.info import ConnectionInfo
from bench.errors import BadInput, BenchError, PeerLost, RunFailed, ServerClosed
from bench.host import network
from bench.store.server_recording import RequestRecorder, shared_recorder
from bench.wire.handshake import ANY_PLACE, Full, Refused
from bench.wire.layout import Buffer
from bench.wire.shm_client import ShmClient
from bench.wire.tcp_client import TcpClient

# Between tries to join. The agent may not yet have seen that another client has left.
_PAUSES_S = (0.002, 0.01, 0.05, 0.1, 0.3)


class Connection:
    """Used by one thread at a time."""

    def __init__(self, info: ConnectionInfo) -> None:
        self._info, self._version = info, 0
        self._state_bytes = info.slots.state_bytes
        self._addresses = list(info.addresses)
        self._end: ShmClient | TcpClient | None = None
        self._recorder: RequestRecorder | None = None
        self._failure: str | None = None  # the server's, which is final

    def exchange(self, states: bytes, is_retry: bool = False) -> Buffer:
        end, recorder = self._end or self._join(), self._recorder
        sent_ns = perf_counter_ns() if recorder else 0
        try:
            reply, self._version = end.exchange(states)
        except BaseException as error:
            self.leave()  # or after a Ctrl-C, the next request would get this one's reply
            if not isinstance(error, PeerLost):
                raise
            if is_retry:
                raise RunFailed(f"lost the server: {error}") from None
        else:
            if recorder:
                recorder.add(
                    *self._key, sent_ns, perf_counter_ns(), len(states) // self._state_bytes
                )
            return reply
        return self.exchange(states, True)  # joining again mends the connection or learns the cause

    def version(self) -> int:
        """Of the weights behind the last reply."""
        return self._version

    def leave(self) -> None:
        end, self._end = self._end, None
        if end:
            end.close()
        if self._recorder:
            self._recorder.flush()

    __del__ = leave

    def _join(self) -> ShmClient | TcpClient:
        # No variable here keeps an error. With its traceback that would be a cycle, and hold the
        # caller's other clients in their places until the next collection of garbage.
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
        self._start_recording(self._end.place, self._end.connection)
        return self._end

    def _connect(self) -> ShmClient | TcpClient:
        """The address that answers becomes the only one."""
        own = self._info
        if own.transport == "shm":
            return ShmClient((self._addresses[0], own.token), ANY_PLACE, own.slots)
        untried = list(self._addresses)
        while True:
            address = untried.pop(0)
            try:
                end = TcpClient((address, own.token), ANY_PLACE, own.slots, own.timeout_s)
            except PeerLost as error:
                if not (untried and _is_unanswered(error)):
                    raise
            else:
                self._addresses = [address]
                return end

    def _explained(self, error: PeerLost) -> BenchError:
        own = self._info
        if isinstance(error, Full):
            return BadInput(
                f"the server's {own.slots.count:,} place(s) for clients are all taken; there are "
                "observers x in_flight of them, so raise either, or close() or drop a client that "
                "you no longer need"
            )
        if isinstance(error, Refused):
            return RunFailed(str(error))
        is_local = own.transport == "shm" or network.is_loopback(self._addresses[0][0])
        if is_local and own.home != network.place():
            return BadInput(
                "the server is on another host or in another container, and listens only there; "
                "start it with address= set to an address that this host can reach"
            )
        if isinstance(error.__cause__, ConnectionRefusedError):
            return ServerClosed(
                "the server is gone: it was closed or killed, or its program has ended"
            )
        where = "" if is_local else " at " + " or ".join(f"{h}:{p}" for h, p in self._addresses)
        return RunFailed(f"lost the server{where}: {error}")

    def _start_recording(self, place: int, connection: int) -> None:
        own = self._info
        if own.record:
            remote_host = self._addresses[0][0] if own.home != network.place() else None
            self._recorder = shared_recorder(own.record, remote_host, os.getpid())
            self._key = place, connection


def _is_unanswered(error: PeerLost) -> bool:
    """Whether nothing listens there. A reset shows that something did, and is just ending."""
    cause = error.__cause__
    return bool(cause) and not isinstance(cause, ConnectionResetError | BrokenPipeError)
