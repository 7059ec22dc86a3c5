"""An open file or socket that a control call hands to another process of this host."""

import io
import mmap
import os


class SharedFile:
    """It owns its descriptor, which is closed at the latest when it is dropped."""

    def __init__(self, fd: int) -> None:
        # Unlike a `__del__` of ours, a file's cannot swallow the exception of a signal handler.
        self.fd, self.close = fd, io.FileIO(fd).close

    @staticmethod
    def in_memory(data: bytes = b"") -> "SharedFile":
        shared = SharedFile(os.memfd_create("actorbench update"))
        with open(shared.fd, "wb", closefd=False) as file:
            file.write(data)
        return shared


def contents_of(fd: int) -> bytes:
    """It leaves the file's position alone, which other processes share."""
    with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapped:
        return mapped[:]
