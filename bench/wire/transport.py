"""The two ends of a transport, by its name. They know slots and bytes, and not what those mean."""

from typing import Protocol

from bench.host.clock import Clock
from bench.wire.handshake import Address, Listener, join
from bench.wire.layout import Buffer
from bench.wire.shm_client import ShmClient
from bench.wire.shm_server import ShmServer, ShmWaiter
from bench.wire.slots import Slots, SlotTable
from bench.wire.tcp_client import TcpClient
from bench.wire.tcp_server import TcpServer, TcpWaiter


class Waiter(Protocol):
    """What an agent sleeps on."""

    waited_ns: int  # time asleep so far
    may_yield: bool  # whether a wait may begin by yielding the core, with Python's lock held

    def wait(self, timeout_ns: int, enough: int = 1) -> None:
        """Sleep until a request has arrived. It may sleep on until `enough` have, or wake early."""

    def wake(self) -> None:
        """End the sleep, from any thread."""

    def close(self) -> None: ...


class AgentEnd(Protocol):
    address: Address
    table: SlotTable

    @property
    def waiter(self) -> Waiter: ...

    def take(self) -> list[int]:
        """The slots whose requests have arrived, oldest first. Call it after each wait."""

    def reply(self, slots: list[int], replies: memoryview) -> list[int]:
        """Answer these slots, in rising order. Their replies lie one after another.

        Never blocks. Returns, for each, the clock from just before it was sent.
        """

    def close(self) -> None: ...


class ClientEnd(Protocol):
    def send(self, game: int, states: bytes) -> None:
        """The agent may not notice the request before `flush`."""

    def flush(self) -> None:
        """Call this before any thinking or waiting."""

    def poll(self, timeout_ns: int | None) -> list[int]:
        """The games whose replies have arrived. It may return early, with none.

        With None, the process's watchdog is the deadline.
        """

    def reply(self, game: int) -> Buffer | None:
        """Valid until that game's next `send`. None if a target has failed that request."""

    def close(self) -> None: ...


def open_server(transport: str, host: str, slots: Slots, clock: Clock) -> AgentEnd:
    server: TcpServer | ShmServer
    if transport == "tcp":
        server = TcpServer(TcpWaiter(clock), slots)
        server.listen(Listener.on_port(host))
    elif transport == "shm":
        server = ShmServer(ShmWaiter(clock, slots.games), slots)
        server.listen(Listener.on_this_host())
    else:
        from bench.wire.rpc import RpcServer

        return RpcServer(slots, clock)
    return server


def open_client(transport: str, address: Address, observer: int, slots: Slots) -> ClientEnd:
    if transport == "tcp":
        return TcpClient(join(address, observer, None), slots)
    if transport == "shm":
        return ShmClient(join(address, observer, None), slots)
    from bench.wire.rpc import RpcClient

    return RpcClient(address, observer, slots)
