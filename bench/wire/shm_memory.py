"""`--transport shm`: states and replies in shared memory.

A sender writes a slot, raises that slot's flag, and posts the receiver's semaphore, which makes a
system call only if the receiver is asleep. A Unix socket hands over the memory, and afterwards only
shows that the peer is alive. The memory is anonymous, so it vanishes with the last process.
"""

import math
import mmap
import os

import numpy as np

from bench.host.semaphore import SEMAPHORE_BYTES
from bench.wire.slots import Slots


class Memory:
    """One agent's shared memory. All observers' slots adjoin, so that a batch can run in place."""

    def __init__(self, fd: int, slots: Slots) -> None:
        parts: list[tuple[tuple[int, ...], type]] = [
            ((1 + slots.observers, SEMAPHORE_BYTES), np.uint8),
            ((slots.count,), np.bool_),
            ((slots.count,), np.bool_),
            ((slots.count,), np.int64),
            ((slots.count,), np.int64),
            ((slots.count,), np.int64),
            ((slots.count, slots.request_bytes), np.uint8),
            ((slots.count, slots.answer_bytes), np.uint8),
        ]
        starts = [0]
        for shape, dtype in parts:
            pages = -(-math.prod(shape) * np.dtype(dtype).itemsize // mmap.PAGESIZE)
            starts.append(starts[-1] + pages * mmap.PAGESIZE)
        os.ftruncate(fd, starts[-1])
        memory = mmap.mmap(fd, starts[-1])
        (
            self.semaphores,  # the agent's, then each observer's
            self.asked,  # a flag for each slot
            self.answered,
            self.arrived_ns,  # on the agent's monotonic clock
            self.sizes,
            self.versions,  # of the weights behind each reply
            self.states,
            self.replies,
        ) = (np.ndarray(shape, dtype, memory, at) for (shape, dtype), at in zip(parts, starts))


def lower_flags(flags: memoryview, seen: bytes) -> list[int]:
    """Lower the flags that are raised in `seen`, a copy of them, and return their indexes."""
    found, index = [], seen.find(1)
    while index >= 0:
        flags[index] = False
        found.append(index)
        index = seen.find(1, index + 1)
    return found
