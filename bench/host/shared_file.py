"""An open file or socket that a control call hands to another process of this host."""

import mmap
import os


class SharedFile:
    """It owns its descriptor, and closes that when it is dropped."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    @staticmethod
    def in_memory(data: bytes = b"") -> "SharedFile":
        shared = SharedFile(os.memfd_create("actorbench update"))
        with open(shared.fd, "wb", closefd=False) as file:
            file.write(data)
        return shared

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def close(self) -> None:
        if (fd := self.detach()) >= 0:
            os.close(fd)

    __del__ = close


def contents_of(fd: int) -> bytes:
    """It leaves the file's position alone, which other processes share."""
    with mmap.mmap(fd, 0, prot=mmap.PROT_READ) as mapped:
        return mapped[:]
