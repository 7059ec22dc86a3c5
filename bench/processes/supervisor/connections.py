"""The supervisor's connections: to the fork server that it starts, and to torchrun's ranks."""

import contextlib
import hmac
import secrets
import socket
import subprocess
import sys
from dataclasses import dataclass, field

from bench.host import network
from bench.host.waiting import readable
from bench.processes import torchrun
from bench.processes.channel import Channel
from bench.processes.messages import Hello

_MOST_STRANGERS = 64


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
    script = (
        f"import sys; sys.path[:] = {sys.path!a}; "
        "from bench.processes.fork_server.server import main; "
        f"main({theirs.fileno()}, {needs_beats})"
    )
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-c", script],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
    return child, Connection(0, Channel(ours))


class RankListener:
    """Where the other ranks connect. It admits whoever shows the token from torchrun's store."""

    def __init__(self, world: torchrun.World, limit_s: float) -> None:
        host = network.LOOPBACK if world.on_one_node else ""
        self._listener = socket.create_server((host, 0), backlog=1024)
        self._token = secrets.token_hex(16)
        self._directory = torchrun.Directory(self._listener.getsockname()[1], self._token, limit_s)
        self._strangers: list[Channel] = []
        self._size = world.size

    def admit(self) -> list[Connection]:
        self._directory.answer_ranks()
        watched: list[socket.socket | Channel] = [self._listener, *self._strangers]
        ready = readable(watched, 0)
        if self._listener in ready:
            with contextlib.suppress(OSError):
                self._strangers.append(Channel(self._listener.accept()[0]))
        admitted = []
        for channel in [channel for channel in self._strangers if channel in ready]:
            messages = channel.read()
            if messages or not channel.is_open:
                self._strangers.remove(channel)
                hello = messages[0] if messages else None
                if isinstance(hello, Hello) and self._is_ours(hello):
                    admitted.append(Connection(hello.rank, channel, hello.host))
                else:
                    channel.sock.close()
        if len(self._strangers) > self._size + _MOST_STRANGERS:
            self._strangers.pop(0).sock.close()
        return admitted

    def close(self) -> None:
        for sock in [self._listener, *(channel.sock for channel in self._strangers)]:
            sock.close()

    def _is_ours(self, hello: Hello) -> bool:
        shown = hello.token.encode(errors="replace")
        return hmac.compare_digest(shown, self._token.encode())


def addresses(connections: list[Connection]) -> list[str]:
    """Each rank's address on the route between the hosts, or loopback if there is one host."""
    socks = [each.channel.sock for each in connections[1:]]
    remote = [sock for sock in socks if sock.getpeername()[0] != sock.getsockname()[0]]
    remote = [sock for sock in remote if not network.is_loopback(sock.getpeername()[0])]
    own = remote[0].getsockname()[0] if remote else network.LOOPBACK
    return [own] + [sock.getpeername()[0] if sock in remote else own for sock in socks]
