"""What the agent's ends of `tcp` and `shm` share: clients that join, are numbered, and leave."""

import select
import socket
from collections.abc import Callable, Sequence

import numpy as np

from bench.errors import BenchError, PeerLost, RunFailed
from bench.wire.handshake import Acceptor, Listener
from bench.wire.slots import SlotTable


def _raise(index: int, error: BenchError) -> None:
    raise error from None


class SocketServer:
    def __init__(self, listener: Listener, table: SlotTable, fds: Sequence[int] = ()) -> None:
        self.table, self.address = table, listener.address
        self.waited_ns, self.may_yield = 0, False
        self.version = 0  # of the weights; every reply carries it
        self.on_join: Callable[[int], None] = lambda index: None
        # By default a client that leaves is an error. Its index stays taken until `vacate`.
        self.on_leave: Callable[[int, BenchError], object] = _raise
        self._epoll = select.epoll()
        self.acceptor = Acceptor(listener, table.slots.observers, self._epoll, self._on_accept, fds)
        # The number that each slot's next request must carry. While the slot is busy, this is the
        # negated number of its request; without a client it is negative too.
        self._due_array = np.full(table.slots.count, -1, np.int64)
        self._due = self._due_array.data

    def vacate(self, index: int) -> None:
        """Free the slots of a client that has left, once none of them is on the device."""
        self._due_array[self.table.slots.of(index)] = -1
        del self.acceptor.accepted[index]

    def close(self) -> None:
        self.acceptor.close()
        self._epoll.close()

    def _on_accept(self, sock: socket.socket, index: int) -> None:
        self._due_array[self.table.slots.of(index)] = 1
        self.on_join(index)

    def _lose(self, index: int, error: BenchError) -> None:
        self.acceptor.disconnect(index)
        self.on_leave(index, error)


def closed_by_client() -> PeerLost:
    return PeerLost("an observer closed its connection")


def invalid_request(rule: object) -> RunFailed:
    return RunFailed(f"the agent dropped a client for an invalid request: {rule}")
