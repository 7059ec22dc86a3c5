"""An open file or socket that a control call hands to another process of this host."""

import ctypes
import io
import mmap
import os

from bench.errors import RunFailed

_MFD_CLOEXEC = 1


def memory_fd() -> int:
    """An empty file in memory. It calls libc, since conda's Python lacks `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"actorbench", _MFD_CLOEXEC)
    if fd < 0:
        raise RunFailed(f"cannot make a file in shared memory: {os.strerror(ctypes.get_errno())}")
    return fd


class SharedFile:
    """It owns its descriptor, which is closed at the latest when it is dropped."""

    def __init__(self, fd: int) -> None:
        # Unlike a `__del__` of ours, a file's cannot swallow the exception of a signal handler.
        self.fd, self.close = fd, io.FileIO(fd).close

    @staticmethod
    def in_memory(data: bytes = b"") -> "SharedFile":
        shared = SharedFile(memory_fd())
        with open(shared.fd, "wb", closefd=False) as file:
            file.write(data)
        return shared


def contents_of(fd: int) -> bytes:
    """It leaves the file's position alone, which other processes share."""
    with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapped:
        return mapped[:]
