"""Wait for a queue, or for descriptors of any number: `select.select` fails from 1024."""

import ctypes
import functools
import queue
import select
from collections.abc import Callable, Iterable
from typing import Protocol, TypeVar


class HasDescriptor(Protocol):
    def fileno(self) -> int: ...


T = TypeVar("T")
File = TypeVar("File", bound=HasDescriptor)


def readable(files: Iterable[File], timeout_s: float) -> list[File]:
    """Those that have data or have ended. The wait is rounded up to a whole millisecond."""
    by_descriptor = {file.fileno(): file for file in files}
    poller = select.poll()
    for descriptor in by_descriptor:
        poller.register(descriptor, select.POLLIN)
    return [by_descriptor[descriptor] for descriptor, _ in poller.poll(timeout_s * 1000)]


class _PollEntry(ctypes.Structure):
    _fields_ = (("fd", ctypes.c_int), ("events", ctypes.c_short), ("revents", ctypes.c_short))


class _Timespec(ctypes.Structure):
    _fields_ = (("seconds", ctypes.c_long), ("nanoseconds", ctypes.c_long))


def precise_waiter(descriptor: int) -> Callable[[int], bool]:
    """A function that waits up to that many nanoseconds, and says whether there is data.

    It calls Linux's ppoll, since all that Python offers is `select` or whole milliseconds. A
    signal ends the wait early.
    """
    entry, timeout = _PollEntry(descriptor, select.POLLIN, 0), _Timespec()
    one = ctypes.c_ulong(1)
    ppoll = functools.partial(
        ctypes.CDLL(None).ppoll, ctypes.byref(entry), one, ctypes.byref(timeout), None
    )

    def wait(timeout_ns: int) -> bool:
        timeout.seconds, timeout.nanoseconds = divmod(timeout_ns, 1_000_000_000)
        return bool(ppoll() > 0)

    return wait


def get_within(items: queue.SimpleQueue[T], timeout_ns: int | None) -> T:
    """`items.get`, for a queue with one reader.

    In CPython 3.11, the first `get` to find the queue empty works its timeout out again. If that
    has passed by then, it waits for ever. So the first one here never blocks.
    """
    if timeout_ns is None:
        return items.get()
    try:
        return items.get_nowait()
    except queue.Empty:
        return items.get(timeout=timeout_ns / 1e9)
