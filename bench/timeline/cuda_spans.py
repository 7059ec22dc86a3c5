"""Time spans by CUDA events. The user's thread only records them; the flusher reads them later."""

import contextlib
import ctypes
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch

from bench.store import tables
from bench.store.chunks import BufferedEvent

_MOST_PENDING = 100_000
_ANCHOR_TRIES = 3
_LONGEST_FIRING_NS = 20_000  # the rest of a slow anchor is the wait for Python's lock
_RELAXED_CAPTURE = 2


@contextlib.contextmanager
def _unseen_by_captures() -> Iterator[None]:
    """By default, reading an event in one thread spoils a graph capture in any other."""
    try:
        exchange = ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode
    except (OSError, AttributeError):
        yield
        return
    mode = ctypes.c_int(_RELAXED_CAPTURE)
    exchange(ctypes.byref(mode))
    try:
        yield
    finally:
        exchange(ctypes.byref(mode))


class CudaSpans:
    def __init__(self) -> None:
        self.finished = 0  # resolved or dropped
        self._pending: deque[tuple[Any, Any, Any, tuple[Any, ...]]] = deque()
        self._streams: dict[Any, Any] = {}
        self._anchors: dict[Any, tuple[Any, int]] = {}

    def begin(self, device: str) -> tuple[Any, Any] | None:
        stream = torch.cuda.current_stream(device)
        if torch.cuda.is_current_stream_capturing():
            return None  # nothing runs now, so there is nothing to time
        return stream, _recorded(stream)

    def end(self, begun: tuple[Any, Any], row: tuple[Any, ...]) -> None:
        stream, start = begun
        if len(self._pending) < _MOST_PENDING:
            self._pending.append((stream.device, start, _recorded(stream), row))
        else:
            self.finished += 1

    @_unseen_by_captures()
    def resolve(self, wait: bool) -> list[BufferedEvent]:
        """The spans that the device has passed, on the host's clock. The last call waits."""
        passed = []
        for _ in range(len(self._pending)):
            entry = self._pending.popleft()
            if wait:
                entry[2].synchronize()
            if entry[2].query():
                passed.append(entry)
            else:
                self._pending.append(entry)
        anchors = {device: self._anchor(device) for device in {entry[0] for entry in passed}}
        events: list[BufferedEvent] = []
        for device, start, end, (kind, name, host_start_ns, thread, args) in passed:
            anchor, anchor_ns, ns_per_ms = anchors[device]
            start_ns = anchor_ns - round(start.elapsed_time(anchor) * ns_per_ms)
            end_ns = start_ns + round(start.elapsed_time(end) * 1e6)
            kind = tables.DEVICE_BATCH if kind == tables.BATCH else tables.DEVICE_SPAN
            events.append((kind, name, start_ns, end_ns, thread, args | {"host": host_start_ns}))
        self.finished += len(events)
        return events

    def _anchor(self, device: Any) -> tuple[Any, int, float]:
        """An event on an idle stream of our own fires at once, which ties the two clocks together.

        The anchor before gives the rate at which they drift.
        """
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)
        tries = []
        for _ in range(_ANCHOR_TRIES):
            event = _recorded(self._streams[device])  # the first record also creates it
            before_ns = time.perf_counter_ns()
            event.record(self._streams[device])
            event.synchronize()
            tries.append((time.perf_counter_ns() - before_ns, before_ns, event))
        took_ns, before_ns, event = min(tries, key=lambda each: each[0])
        at_ns, ns_per_ms = before_ns + min(took_ns // 2, _LONGEST_FIRING_NS), 1e6
        if device in self._anchors:
            last, last_ns = self._anchors[device]
            apart_ms = last.elapsed_time(event)
            # A delayed anchor would show a drift that no clock has.
            if apart_ms and abs((at_ns - last_ns) / apart_ms / 1e6 - 1) < 2e-4:
                ns_per_ms = (at_ns - last_ns) / apart_ms
        self._anchors[device] = event, at_ns
        return event, at_ns, ns_per_ms


def _recorded(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
