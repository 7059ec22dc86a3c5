"""A POSIX semaphore in memory that processes share, and a barrier for that memory.

`multiprocessing`'s semaphores reach a process only as it starts, and leave a file if it is killed.
"""

import ctypes
import functools
import platform
import threading
import time
from collections.abc import Callable

import numpy as np

CACHE_LINE_BYTES = 64  # a semaphore fits into one
# Whether another core may see our writes in another order than we made them.
REORDERS_WRITES = platform.machine() != "x86_64"
_S_NS = 1_000_000_000
# Calls through the first release Python's lock, which is needless for those that are quick.
_BLOCKING, _QUICK = ctypes.CDLL(None), ctypes.PyDLL(None)
_MOST_POSTS = range(1 << 16)


class Semaphore:
    """`post`, `take` and `wait` return 0 if they succeed. Only sleeping makes a system call."""

    def __init__(self, memory: np.ndarray, is_new: bool = False) -> None:
        self._memory = memory  # keeps it mapped
        address = ctypes.c_void_p(memory.ctypes.data)
        blocking, quick = _BLOCKING, _QUICK
        if is_new:
            quick.sem_init(address, 1, 0)
        self._deadline = (ctypes.c_long * 2)()
        self.post: Callable[[], int] = functools.partial(quick.sem_post, address)
        self.take: Callable[[], int] = functools.partial(quick.sem_trywait, address)
        # Waits until the deadline that was last set. A signal ends it early.
        self.wait: Callable[[], int]
        if hasattr(blocking, "sem_clockwait"):
            self._now_ns = time.monotonic_ns
            clock = time.CLOCK_MONOTONIC
            self.wait = functools.partial(blocking.sem_clockwait, address, clock, self._deadline)
        else:  # before glibc 2.30, only by the time of day
            self._now_ns = time.time_ns
            self.wait = functools.partial(blocking.sem_timedwait, address, self._deadline)

    def drain(self) -> None:
        """Take the posts that have been made. A peer that never stops posting cannot hold us."""
        for _ in _MOST_POSTS:
            if self.take():
                return

    def set_deadline(self, timeout_ns: int) -> None:
        self._deadline[0], self._deadline[1] = divmod(self._now_ns() + timeout_ns, _S_NS)


def memory_barrier() -> None:
    """No read or write is moved across this. Python has no other way to ask for that."""
    lock = threading.Lock()
    lock.acquire()
    lock.release()
    lock.acquire()
