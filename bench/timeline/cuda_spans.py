"""Time spans by CUDA events. The user's thread only records them; the writer reads them later."""

import contextlib
import ctypes
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

import torch

from bench.host.device_clock import DeviceClock, between_ns
from bench.store import tables
from bench.store.chunks import BufferedEvent

_MOST_PENDING = 100_000
_WATCHED_EVENTS = 3  # one may be seen late, while another thread has Python's lock
_SPIN_NS, _LONGEST_WATCH_NS = 100_000, 100_000_000
_NON_BLOCKING = 1  # a stream that does not wait for the default one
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
        self._clocks: defaultdict[Any, DeviceClock] = defaultdict(DeviceClock)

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
        seen_ns = time.perf_counter_ns()
        for device, start, _, (_, _, host_start_ns, _, _) in passed:
            self._clocks[device].observe(start, host_start_ns, seen_ns)
        for device in {entry[0] for entry in passed}:
            self._watch_an_event_fire(device)
        events: list[BufferedEvent] = []
        for device, start, end, (kind, name, host_start_ns, thread, args) in passed:
            start_ns = self._clocks[device].time_of(start, not_before_ns=host_start_ns)
            end_ns = start_ns + between_ns(start, end)
            kind = tables.DEVICE_BATCH if kind == tables.BATCH else tables.DEVICE_SPAN
            events.append((kind, name, start_ns, end_ns, thread, args | {"host": host_start_ns}))
        self.finished += len(events)
        return events

    def _watch_an_event_fire(self, device: Any) -> None:
        """The spans' own events bound the clock only loosely, if the GPU runs behind the host."""
        if device not in self._streams:
            self._streams[device] = _private_stream(device)
        if (stream := self._streams[device]) is None:
            return
        began_ns = time.perf_counter_ns()
        for _ in range(_WATCHED_EVENTS):
            event = _recorded(stream)  # the first record also creates it, which is slow
            recorded_ns = unfired_ns = time.perf_counter_ns()
            event.record(stream)
            while True:
                now_ns = time.perf_counter_ns()
                if event.query():
                    break
                unfired_ns = now_ns
                if now_ns - began_ns > _LONGEST_WATCH_NS:
                    return
                if now_ns - recorded_ns > _SPIN_NS:  # spinning holds Python's lock
                    time.sleep(_SPIN_NS / 1e9)
            self._clocks[device].observe(event, unfired_ns, time.perf_counter_ns())


def _private_stream(device: Any) -> Any:
    """A new stream, or None. Torch's own come from a pool that the user's code shares."""
    runtime = "hip" if torch.version.hip else "cuda"
    create = getattr(ctypes.CDLL(None), f"{runtime}StreamCreateWithFlags", None)
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        if create is None or create(ctypes.byref(handle), _NON_BLOCKING):
            return None
    return torch.cuda.ExternalStream(handle.value, device)


def _recorded(stream: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(stream)
    return event
