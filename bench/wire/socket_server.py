"""What the agent's ends of `tcp` and `shm` share: clients that join, are numbered, and leave."""

import select
import socket
from collections.abc import Callable, Sequence

import numpy as np

from bench.errors import BenchError, PeerLost, RunFailed
from bench.host.clock import Clock
from bench.store import tables
from bench.wire import handshake
from bench.wire.frames import MODEL_RAISED, MODEL_REMOVED, text_frame
from bench.wire.handshake import ANY_INDEX, FULL, Address, Authenticator, Listener
from bench.wire.slots import SlotTable


class SocketWaiter:
    """An agent has one, on which it sleeps for the clients of all its models."""

    def __init__(self, clock: Clock) -> None:
        self.waited_ns, self.may_yield = 0, False
        self.clock, self.epoll = clock, select.epoll()
        self.authenticator: Authenticator | None = None

    def wait(self, timeout_ns: int, enough: int = 1) -> None:
        raise NotImplementedError

    def wake(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        if self.authenticator:
            self.authenticator.close()
        self.epoll.close()


def _raise(index: int, error: BenchError) -> None:
    raise error from None


class SocketServer:
    """The slots of one model, and their clients."""

    address: Address  # if it listens itself

    def __init__(self, waiter: SocketWaiter, table: SlotTable, fds: Sequence[int] = ()) -> None:
        self.waiter, self.table, self._fds = waiter, table, fds
        self.version = 0  # of the weights; every reply carries it
        self.clients: dict[int, socket.socket] = {}  # by index
        # By default a client that leaves is an error. Its index stays taken until `vacate`.
        self.on_leave: Callable[[int, BenchError], object] = _raise
        self.receipts: tables.Log | None = None  # if set, it gets the clients' own stamps
        self._receipted = [0] * table.slots.count  # the number of each slot's last
        # The number that each slot's next request must carry. While the slot is busy, this is the
        # negated number of its request; without a client it is negative too.
        self._due_array = np.full(table.slots.count, -1, np.int64)
        self._due = self._due_array.data

    def listen(self, listener: Listener) -> None:
        def on_hello(sock: socket.socket, wanted: int) -> None:
            if not self.admit(sock, wanted):
                handshake.refuse(sock, FULL)

        self.address, waiter = listener.address, self.waiter
        expected = self.table.slots.observers
        waiter.authenticator = Authenticator(listener, on_hello, expected, waiter.epoll)

    def admit(
        self,
        sock: socket.socket,
        wanted: int = ANY_INDEX,
        on_join: Callable[[int], object] = lambda index: None,
    ) -> bool:
        """False if no slot is free. One thread at a time may call it, also beside the loop."""
        index = handshake.free_index(self.clients, self.table.slots.observers, wanted)
        if index is None:
            return False
        sock.setblocking(False)
        self.clients[index] = sock
        on_join(index)
        self._due_array[self.table.slots.of(index)] = 1
        self._attach(sock, index)
        self.waiter.epoll.register(sock, select.EPOLLIN)
        handshake.welcome(sock, index, self._fds)
        return True

    def take(self) -> list[int]:
        raise NotImplementedError

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        raise NotImplementedError

    def fail(self, slot: int, text: str) -> list[int]:
        """Like `reply`, for one request at which the model raised."""
        number, now_ns = -self._due[slot], self.waiter.clock()
        self._due[slot] = number + 1
        self._tell(slot // self.table.slots.games, text_frame(MODEL_RAISED, text, number))
        return [now_ns]

    def vacate(self, index: int) -> None:
        """Free the slots of a client that has left, once none of them is on the device."""
        self._due_array[self.table.slots.of(index)], self._receipted[index] = -1, 0
        del self.clients[index]

    def dismiss(self) -> None:
        """Tell each client that its model is gone, and that no request of its is being run."""
        self.on_leave = lambda index, error: None
        for index in list(self.clients):
            self._tell(index, text_frame(MODEL_REMOVED, "the model was removed"))
        self.close()

    def close(self) -> None:
        for sock in self.clients.copy().values():
            self._disconnect(sock)

    def _attach(self, sock: socket.socket, index: int) -> None:
        raise NotImplementedError

    def _detach(self, fd: int) -> None:
        raise NotImplementedError

    def _tell(self, index: int, frame: bytes) -> None:
        raise NotImplementedError

    def _disconnect(self, sock: socket.socket) -> bool:
        """False if that was done before."""
        if (fd := sock.fileno()) < 0:
            return False
        self._detach(fd)
        self.waiter.epoll.unregister(fd)
        sock.close()
        return True

    def _lose(self, index: int, error: BenchError) -> None:
        if self._disconnect(self.clients[index]):
            self.on_leave(index, error)

    def _note_receipt(self, slot: int, number: int, *stamps: int) -> None:
        """Only the last answered request counts, and only once."""
        is_new = self._receipted[slot] < number == abs(self._due[slot]) - 1
        if is_new and self.receipts is not None:
            self._receipted[slot] = number
            self.receipts.add(self.table.rows[slot, 0], number, *stamps)


def closed_by_client() -> PeerLost:
    return PeerLost("an observer closed its connection")


def invalid_request(rule: object) -> RunFailed:
    return RunFailed(f"the agent dropped a client for an invalid request: {rule}")
