"""From a transport's name to its two ends. Torch is imported only for RPC's."""

from typing import Any

from bench.host.clock import Clock
from bench.serving.slots import Slots
from bench.serving.transports.admission import Entrance
from bench.serving.transports.protocol import Client, Server
from bench.serving.transports.shm_client import ShmClient
from bench.serving.transports.shm_server import ShmServer
from bench.serving.transports.tcp_client import TcpClient
from bench.serving.transports.tcp_server import TcpServer


def open_server(transport: str, host: str, slots: Slots, clock: Clock) -> Server:
    if transport == "tcp":
        return TcpServer(Entrance.on_port(host), slots, clock)
    if transport == "shm":
        return ShmServer(Entrance.on_this_host(), slots, clock)
    from bench.serving.transports.rpc import RpcServer

    return RpcServer(slots, clock)


def open_client(transport: str, address: Any, observer: int, slots: Slots) -> Client:
    if transport == "tcp":
        return TcpClient(address, observer, slots)
    if transport == "shm":
        return ShmClient(address, observer, slots)
    from bench.serving.transports.rpc import RpcClient

    return RpcClient(address, observer, slots)
