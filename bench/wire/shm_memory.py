"""`--transport shm`: states and replies in shared memory.

A sender writes a slot and its header, raises the slot's flag, and posts the receiver's semaphore,
which makes a system call only if the receiver is asleep. A Unix socket hands over the memory, and
afterwards shows that the peer is alive. The memory is anonymous, so it vanishes with the last
process.
"""

import math
import mmap
import os

import numpy as np

from bench.host.semaphore import CACHE_LINE_BYTES, Semaphore
from bench.wire.handshake import Refused
from bench.wire.slots import Slots

_HEADER_FIELDS = {
    # The client writes these. The last four are its own stamps of its last answered request.
    "number": np.uint64,
    "sent_ns": np.int64,
    "count": np.uint32,
    "receipt_waited_us": np.uint32,
    "receipt_number": np.int64,
    "receipt_sent_ns": np.int64,
    "receipt_received_ns": np.int64,
    # The agent writes these.
    "answered_number": np.int64,
    "version": np.uint32,
    "is_dropped": np.uint32,
}
SLOT_HEADER = np.dtype(list(_HEADER_FIELDS.items()))
RECEIPT_FIELDS = ("receipt_number", "receipt_sent_ns", "receipt_received_ns", "receipt_waited_us")
assert SLOT_HEADER.itemsize == CACHE_LINE_BYTES


def agent_semaphore(fd: int, is_new: bool = False) -> Semaphore:
    """It has a file of its own, since it serves all of the agent's models."""
    os.ftruncate(fd, CACHE_LINE_BYTES)
    memory = np.ndarray(CACHE_LINE_BYTES, np.uint8, mmap.mmap(fd, CACHE_LINE_BYTES))
    return Semaphore(memory, is_new)


def map_for_client(fds: list[int], slots: Slots) -> tuple[Semaphore, "Memory"]:
    """From the files that the handshake brought, which this closes."""
    try:
        if len(fds) < 2:
            raise Refused("this process has too many open files to take the server's memory")
        return agent_semaphore(fds[0]), Memory(fds[1], slots)
    finally:
        for fd in fds:
            os.close(fd)


class Memory:
    """One model's shared memory. All clients' slots adjoin, so that a batch can run in place."""

    def __init__(self, fd: int, slots: Slots) -> None:
        parts: list[tuple[tuple[int, ...], np.dtype]] = [
            ((slots.observers, CACHE_LINE_BYTES), np.dtype(np.uint8)),
            ((slots.count,), np.dtype(np.uint8)),
            ((slots.count,), np.dtype(np.uint8)),
            ((slots.count,), SLOT_HEADER),
            ((slots.count, slots.request_bytes), np.dtype(np.uint8)),
            ((slots.count, slots.answer_bytes), np.dtype(np.uint8)),
        ]
        starts = [0]
        for shape, dtype in parts:
            pages = -(-math.prod(shape) * dtype.itemsize // mmap.PAGESIZE)
            starts.append(starts[-1] + pages * mmap.PAGESIZE)
        os.ftruncate(fd, starts[-1])
        memory = mmap.mmap(fd, starts[-1])
        (
            self.semaphores,  # each client's
            self.asked,  # a flag for each slot
            self.answered,
            self.headers,
            self.states,
            self.replies,
        ) = (np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(parts, starts))


def lower_flags(flags: memoryview, seen: bytes) -> list[int]:
    """Lower the flags that are raised in `seen`, a copy of them, and return their indexes."""
    if 0 not in seen:
        flags[:] = bytes(len(seen))
        return list(range(len(seen)))
    found, index = [], seen.find(1)
    while index >= 0:
        flags[index] = 0
        found.append(index)
        index = seen.find(1, index + 1)
    return found


def raise_flags(flags: np.ndarray, indexes: np.ndarray) -> None:
    """Raise many flags, with exactly one store for each.

    A slice would go through memcpy or memset, which may write a byte twice. That would raise a flag
    again after the peer has seen and lowered it.
    """
    flags[indexes] = 1
