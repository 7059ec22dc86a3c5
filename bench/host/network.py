"""Addresses and interfaces: where a member listens."""

import contextlib
import os
import socket

from bench.errors import BadInput
from bench.host.clock import clock_host

LOOPBACK, DEFAULT_PORT = "127.0.0.1", 29501
_VARIABLES = ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")


def is_loopback(address: str) -> bool:
    return address.startswith("127.")


def host_id() -> str:
    """Equal for processes that can share memory and abstract sockets."""
    with contextlib.suppress(OSError):
        return f"{clock_host()}/{os.readlink('/proc/self/ns/net')}"
    return clock_host()


def interfaces() -> list[tuple[str, str]]:
    """This host's (name, IPv4 address) pairs."""
    import psutil

    return [
        (name, entry.address)
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    ]


def local_address(name: str) -> str:
    """What `--master_addr` means for a local launch."""
    try:
        address = socket.gethostbyname(name)
    except (OSError, UnicodeError):
        raise BadInput(f"--master_addr {name} resolves to no IPv4 address") from None
    if is_loopback(address):
        return LOOPBACK
    if address not in (own for _, own in interfaces()):
        raise BadInput(f"--master_addr {name} is not this host; use torchrun for several hosts")
    return address


def use_interface(address: str) -> str:
    """Point torch at the interface that has `address`, and return where to listen.

    Across hosts, an interface that the user has named wins.
    """
    known = interfaces()
    named = [] if is_loopback(address) else [os.environ[v] for v in _VARIABLES if v in os.environ]
    wanted = named[0].split(",")[0] if named else address
    for name, own in known:
        if wanted in (name, own):
            for variable in _VARIABLES:
                if not named or variable not in os.environ:
                    os.environ[variable] = name
            return own
    raise BadInput(f"host {socket.gethostname()} has no IPv4 interface {wanted}")


def interfaces_set_aside(address: str) -> str:
    """The user's variables that `use_interface` overrules at that address, as they were set."""
    named = {name: os.environ[name] for name in _VARIABLES if os.environ.get(name)}
    unused = [f"{name}={value}" for name, value in named.items() if value not in ("lo", "lo0")]
    return " with ".join(unused) if is_loopback(address) else ""


def listen_for_group(address: str, port: int | None) -> socket.socket:
    """A port that the user named must be free; the default gives way to any free one."""
    try:
        return socket.create_server((address, port or DEFAULT_PORT), backlog=1024)
    except OSError as error:
        if port is None:
            return socket.create_server((address, 0), backlog=1024)
        raise BadInput(
            f"--master_port {port} cannot be used: {os.strerror(error.errno or 0)}; "
            "name another, or none to take a free one"
        ) from None
