"""The connection between a benchmark's learner and one observer or agent. No states travel on it.

On one host it is a Unix socket, and weights travel as a memory file, as a server's do. Between
hosts it is TCP, and their bytes follow the frame.
"""

import mmap
import os
import socket
import struct

from bench.errors import PeerLost
from bench.host.shared_file import SharedFile
from bench.host.waiting import readable
from bench.wire.handshake import Address, join, set_tcp_options

# To the learner: one of these kinds, with the states played so far or the version now served.
TO_LEARNER = struct.Struct("<qq")
PLAYED, FETCH, LOADED = range(3)
# From it: how many states the peer may have sent in all, the newest version, and in the answer to
# FETCH the size of its weights. That is 0 if steps only wait, and so change no weights.
_FROM_LEARNER = struct.Struct("<qqq")
_NO_WEIGHTS = -1


def tell(sock: socket.socket, allowed: int, version: int) -> None:
    sock.sendall(_FROM_LEARNER.pack(allowed, version, _NO_WEIGHTS))


def send_weights(
    sock: socket.socket, allowed: int, version: int, weights: SharedFile | None
) -> None:
    size = os.fstat(weights.fd).st_size if weights else 0
    frame = _FROM_LEARNER.pack(allowed, version, size)
    if weights and sock.family == socket.AF_UNIX:
        socket.send_fds(sock, [frame], [weights.fd])
        return
    sock.sendall(frame)
    if weights:
        with open(weights.fd, "rb", closefd=False) as file:
            file.seek(0)
            sock.sendfile(file)


class LearnerLink:
    """The end at an observer or agent. `allowed` and `version` are the last that it has read."""

    def __init__(self, address: Address, index: int) -> None:
        self._sock = join(address, index, None).sock
        if self._sock.family != socket.AF_UNIX:
            set_tcp_options(self._sock, None)
        self.allowed = self.version = 0

    def send(self, kind: int, number: int = 0) -> None:
        try:
            self._sock.sendall(TO_LEARNER.pack(kind, number))
        except OSError as error:
            raise _lost() from error

    def listen(self, timeout_s: float) -> None:
        """Read all that has come, after a wait for the first of it. -1 waits for ever."""
        while readable([self._sock], timeout_s):
            self._read_frame()
            timeout_s = 0

    def fetch(self) -> SharedFile | None:
        """The weights of the newest version, which `version` then is."""
        self.send(FETCH)
        size, fds = _NO_WEIGHTS, list[int]()
        while size == _NO_WEIGHTS:
            size, fds = self._read_frame()
        if fds or not size:
            return SharedFile(fds[0]) if fds else None
        weights = SharedFile.in_memory()
        os.ftruncate(weights.fd, size)
        with mmap.mmap(weights.fd, size) as mapped, memoryview(mapped) as whole:
            self._fill(whole)
        return weights

    def _read_frame(self) -> tuple[int, list[int]]:
        frame = bytearray(_FROM_LEARNER.size)
        try:
            start, fds, _, _ = socket.recv_fds(self._sock, len(frame), 1)
        except OSError as error:
            raise _lost() from error
        frame[: len(start)] = start
        self._fill(memoryview(frame), len(start))
        self.allowed, self.version, size = _FROM_LEARNER.unpack(frame)
        return size, fds

    def _fill(self, view: memoryview, filled: int = 0) -> None:
        while filled < len(view):
            try:
                count = self._sock.recv_into(view[filled:])
            except OSError as error:
                raise _lost() from error
            if not count:
                raise _lost()
            filled += count


def _lost() -> PeerLost:
    return PeerLost("the learner closed its connection")
