"""A lazy stand-in for CUDA, on the CPU.

Inside it, every torch operator is only queued on the current stream. Queued work runs when
something waits for it, in a random order among those that CUDA allows, and results are garbage
until then. So code that lacks a wait gives wrong answers here, as it sometimes would on a GPU.
The mock runtime of tests/cuda cannot show that: it moves data at once, and torch's race detector
sees neither the host's reads nor a graph's replay.
"""

import contextlib
import functools
import random
import sys
import time
from collections import deque

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from bench.devices import cuda

aten = torch.ops.aten


class Stream:
    def __init__(self, gpu):
        self.gpu, self.queue = gpu, deque()  # of functions, and of the marks that it waits for
        gpu.streams.append(self)

    def wait_event(self, event):
        if self.gpu.does_wait() and event.mark:
            self.queue.append(event.mark)

    def synchronize(self):
        if self.gpu.does_wait("synchronize"):
            self.gpu.run_until(lambda: not self.queue)


class Mark:
    """One recording of an event."""

    at_ns = None


class Event:
    def __init__(self, gpu, enable_timing=False):
        self.gpu, self.is_timed, self.mark = gpu, enable_timing, None

    def record(self, stream):
        mark = self.mark = Mark()

        def fire():
            mark.at_ns = time.perf_counter_ns()

        stream.queue.append(fire)

    def query(self):
        self.gpu.run_some()
        return self.mark.at_ns is not None

    def synchronize(self):
        if self.gpu.does_wait("synchronize"):
            self.gpu.run_until(lambda: self.mark.at_ns is not None)

    def elapsed_time(self, other):
        if not (self.is_timed and other.is_timed and self.mark.at_ns and other.mark.at_ns):
            raise RuntimeError("both events must be timed, and completed")
        return (other.mark.at_ns - self.mark.at_ns) / 1e6


class Graph:
    def __init__(self, gpu):
        self.gpu, self.work = gpu, []

    def replay(self):
        self.gpu.calls.append("replay")
        self.gpu.current.queue.extend(self.work)


class FakeCuda(TorchDispatchMode):
    """`skipped` is a line of cuda.py whose wait is to be left out."""

    def __init__(self, monkeypatch, seed=0, skipped=None):
        super().__init__()
        self.calls, self.streams, self.capturing = [], [], None
        self._random, self._skipped = random.Random(seed), skipped
        self.current = Stream(self)
        for name, value in {
            "Stream": functools.partial(Stream, self),
            "Event": functools.partial(Event, self),
            "CUDAGraph": functools.partial(Graph, self),
            "graph": self._capture,
            "graph_pool_handle": object,
            "stream": self._use,
            "set_stream": functools.partial(setattr, self, "current"),
            "current_stream": lambda device: self.current,
            "get_device_name": lambda device: "fake",
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
        monkeypatch.setattr(cuda, "pinned_like", self._pinned_like)
        self._host_memory = set()

    @property
    def is_idle(self):
        return not any(stream.queue for stream in self.streams)

    def does_wait(self, call=None):
        caller = sys._getframe(2)
        if (caller.f_code.co_filename, caller.f_lineno) == (cuda.__file__, self._skipped):
            return False
        if call:
            self.calls.append(call)
        return True

    def run_until(self, is_done):
        while not is_done():
            assert not self.is_idle, "it waits for something that was never queued"
            self._step()

    def run_some(self):
        while self._random.random() < 0.7 and self._step():
            pass

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            parts = func.decompose(*args, **kwargs)
        if parts is not NotImplemented:
            return parts
        if func.is_view or func is aten._unsafe_view.default:
            return func(*args, **kwargs)
        if func is aten._local_scalar_dense.default or self._is_blocking_copy(func, args, kwargs):
            self.run_until(lambda: not self.current.queue)
            return func(*args, **kwargs)
        queue = self.capturing.work if self.capturing else self.current.queue
        if func._schema.is_mutable:
            queue.append(lambda: func(*args, **kwargs))
            return args[0]
        results = func(*args, **kwargs)  # for their shapes
        tensors = pytree.tree_leaves(results)
        for tensor in tensors:
            tensor.fill_(1 if tensor.dtype == torch.bool else 77)

        def compute():
            for tensor, value in zip(tensors, pytree.tree_leaves(func(*args, **kwargs))):
                tensor.copy_(value)

        queue.append(compute)
        return results

    def _is_blocking_copy(self, func, args, kwargs):
        if func is not aten.copy_.default or any(args[2:]) or kwargs.get("non_blocking"):
            return False
        return any(tensor.untyped_storage().data_ptr() in self._host_memory for tensor in args[:2])

    def _pinned_like(self, tensor):
        with _disable_current_modes():
            pinned = torch.zeros_like(tensor)
        self._host_memory.add(pinned.data_ptr())
        return pinned

    def _step(self):
        """Do the next thing of one stream that can go on. Returns whether there was one."""
        able = [stream for stream in self.streams if stream.queue and _can_pass(stream.queue[0])]
        if able:
            work = self._random.choice(able).queue.popleft()
            if not isinstance(work, Mark):
                with _disable_current_modes(), torch.inference_mode():
                    work()
        return bool(able)

    @contextlib.contextmanager
    def _use(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before

    @contextlib.contextmanager
    def _capture(self, graph, pool, stream, capture_error_mode):
        self.run_until(lambda: self.is_idle)
        self.capturing = graph
        try:
            with self._use(stream):
                yield
        finally:
            self.capturing = None


def _can_pass(work):
    return not isinstance(work, Mark) or work.at_ns is not None
