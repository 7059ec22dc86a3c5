"""From a transport's name to its two ends. Torch is imported only for RPC's."""

from typing import Any

from bench.host.clock import Clock
from bench.wire.handshake import Listener, join
from bench.wire.protocol import Client, Server
from bench.wire.shm_client import ShmClient
from bench.wire.shm_server import ShmServer
from bench.wire.slots import Slots
from bench.wire.tcp_client import TcpClient
from bench.wire.tcp_server import TcpServer


def open_server(transport: str, host: str, slots: Slots, clock: Clock) -> Server:
    if transport == "tcp":
        return TcpServer(Listener.on_port(host), slots, clock)
    if transport == "shm":
        return ShmServer(Listener.on_this_host(), slots, clock)
    from bench.wire.rpc import RpcServer

    return RpcServer(slots, clock)


def open_client(transport: str, address: Any, observer: int, slots: Slots) -> Client:
    if transport == "tcp":
        return TcpClient(join(address, observer, None), slots)
    if transport == "shm":
        return ShmClient(join(address, observer, None), slots)
    from bench.wire.rpc import RpcClient

    return RpcClient(address, observer, slots)
