"""How both ends of `tcp` use their sockets."""

import socket

LONGEST_READ = 1 << 20
_LONGEST_QUIET_S = 10  # before the kernel asks whether a silent peer's host is still there


def set_options(sock: socket.socket, timeout_s: float) -> None:
    """A peer whose host has not answered for `timeout_s` is lost; with 0, never."""
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if timeout_s:
        quiet_s = max(min(int(timeout_s) // 2, _LONGEST_QUIET_S), 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, quiet_s)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(timeout_s * 1000))
