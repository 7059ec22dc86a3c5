"""From a transport's name to its two ends. Torch is imported only for RPC's."""

from bench.host.clock import Clock
from bench.wire.handshake import Address, Listener, join
from bench.wire.shm_client import ShmClient
from bench.wire.shm_server import ShmServer
from bench.wire.slots import Slots
from bench.wire.tcp_client import TcpClient
from bench.wire.tcp_server import TcpServer
from bench.wire.transport import AgentEnd, ClientEnd


def open_server(transport: str, host: str, slots: Slots, clock: Clock) -> AgentEnd:
    if transport == "tcp":
        return TcpServer(Listener.on_port(host), slots, clock)
    if transport == "shm":
        return ShmServer(Listener.on_this_host(), slots, clock)
    from bench.wire.rpc import RpcServer

    return RpcServer(slots, clock)


def open_client(transport: str, address: Address, observer: int, slots: Slots) -> ClientEnd:
    if transport == "tcp":
        return TcpClient(join(address, observer, None), slots)
    if transport == "shm":
        return ShmClient(join(address, observer, None), slots)
    from bench.wire.rpc import RpcClient

    return RpcClient(address, observer, slots)
