"""The supervisor's connections: to the fork server that it starts, and to torchrun's ranks."""

import socket
import subprocess
from dataclasses import dataclass, field

from bench.host import network, process
from bench.processes import torchrun
from bench.processes.channel import Channel
from bench.wire.handshake import Acceptor, Listener


@dataclass
class Connection:
    rank: int
    channel: Channel
    host: str | None = None  # known once it has said hello
    is_lost: bool = False
    members: list[str] = field(default_factory=list)


def start_fork_server(needs_beats: bool) -> tuple[subprocess.Popen[bytes], Connection]:
    """It is a new interpreter, because a fork would inherit a notebook's threads, or its CUDA."""
    ours, theirs = socket.socketpair()
    main = "bench.processes.fork_server.server:main"
    with theirs:
        child = subprocess.Popen(
            process.interpreter_command(main, theirs.fileno(), needs_beats),
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
    return child, Connection(0, Channel(ours))


class RankListener:
    """Where the other ranks connect. It accepts whoever shows the token from torchrun's store."""

    def __init__(self, world: torchrun.World, limit_s: float) -> None:
        listener = Listener.on_port(network.LOOPBACK if world.on_one_node else "")
        self._acceptor = Acceptor(listener, world.size)
        self._directory = torchrun.Directory(
            listener.sock.getsockname()[1], listener.token, limit_s
        )

    def accept(self) -> list[Connection]:
        self._directory.answer_ranks()
        accepted = self._acceptor.accept_next(0)
        return [Connection(rank, Channel(sock)) for rank, sock in accepted.items()]

    def close(self) -> None:
        self._acceptor.close()


def addresses(connections: list[Connection]) -> list[str]:
    """Each rank's address on the route between the hosts, or loopback if there is one host."""
    socks = [each.channel.sock for each in connections[1:]]
    remote = [sock for sock in socks if sock.getpeername()[0] != sock.getsockname()[0]]
    remote = [sock for sock in remote if not network.is_loopback(sock.getpeername()[0])]
    own = remote[0].getsockname()[0] if remote else network.LOOPBACK
    return [own] + [sock.getpeername()[0] if sock in remote else own for sock in socks]
