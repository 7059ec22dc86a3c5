"""Start this host's keeper and, under torchrun, admit the other ranks' keepers."""

import contextlib
import hmac
import secrets
import select
import socket
import subprocess
import sys
from dataclasses import dataclass, field

from bench.processes import network, torchrun
from bench.processes.channel import Channel, Message

_MOST_STRANGERS = 64


@dataclass
class Link:
    rank: int
    channel: Channel
    host: str | None = None  # known once it has said hello
    is_lost: bool = False
    members: list[str] = field(default_factory=list)


def start_keeper(minds_silence: bool) -> tuple[subprocess.Popen[bytes], Link]:
    """A new interpreter: forking would inherit a notebook's threads, or its CUDA."""
    ours, theirs = socket.socketpair()
    script = (
        f"import sys; sys.path[:] = {sys.path!a}; "
        "from bench.processes.fork_server.server import main; "
        f"main({theirs.fileno()}, {minds_silence})"
    )
    with theirs:
        child = subprocess.Popen(
            [sys.executable, "-c", script],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Ctrl-C is for the supervisor alone
        )
    return child, Link(0, Channel(ours))


class Door:
    """Where the other ranks connect. It admits whoever shows the token from torchrun's store."""

    def __init__(self, world: torchrun.World, limit_s: float) -> None:
        host = network.LOOPBACK if world.on_one_node else ""
        self._listener = socket.create_server((host, 0), backlog=1024)
        self._token = secrets.token_hex(16)
        self._store = torchrun.publish(self._listener.getsockname()[1], self._token, limit_s)
        self._strangers: list[Channel] = []
        self._size = world.size

    def admit(self) -> list[Link]:
        watched: list[socket.socket | Channel] = [self._listener, *self._strangers]
        ready = select.select(watched, [], [], 0)[0]
        if self._listener in ready:
            with contextlib.suppress(OSError):
                self._strangers.append(Channel(self._listener.accept()[0]))
        admitted = []
        for channel in [channel for channel in self._strangers if channel in ready]:
            messages = channel.read()
            if messages or not channel.is_open:
                self._strangers.remove(channel)
                if messages and self._is_ours(messages[0]):
                    admitted.append(Link(messages[0]["rank"], channel, messages[0]["host"]))
                else:
                    channel.sock.close()
        if len(self._strangers) > self._size + _MOST_STRANGERS:
            self._strangers.pop(0).sock.close()
        return admitted

    def close(self) -> None:
        for sock in [self._listener, *(channel.sock for channel in self._strangers)]:
            sock.close()

    def _is_ours(self, hello: Message) -> bool:
        shown = str(hello.get("token")).encode(errors="replace")
        return hmac.compare_digest(shown, self._token.encode())


def addresses(links: list[Link]) -> list[str]:
    """Each rank's address on the route between the hosts, or loopback if there is one host."""
    socks = [link.channel.sock for link in links[1:]]
    remote = [sock for sock in socks if sock.getpeername()[0] != sock.getsockname()[0]]
    remote = [sock for sock in remote if not network.is_loopback(sock.getpeername()[0])]
    own = remote[0].getsockname()[0] if remote else network.LOOPBACK
    return [own] + [sock.getpeername()[0] if sock in remote else own for sock in socks]
