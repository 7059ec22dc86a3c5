"""Enough of torch.cuda, on the CPU, to run the logic around it. It proves nothing about a GPU."""

import contextlib
import time

import torch

from bench.serving.devices import cuda


class FakeCuda:
    def __init__(self, monkeypatch):
        self.calls, self.capturing, self.lag_ns = [], None, 0
        fake = self

        class Stream:
            device = "cuda:0"

            def __init__(self, device=None):
                pass

            def synchronize(self):
                fake.calls.append("synchronize")

            def wait_stream(self, other):
                pass

        class Event:
            """Fires `lag_ns` after it is recorded on the user's stream, and at once on another."""

            def __init__(self, enable_timing):
                assert enable_timing

            def record(self, stream):
                self.at = time.perf_counter_ns() + fake.lag_ns * (stream is current)

            def query(self):
                return time.perf_counter_ns() >= self.at

            def synchronize(self):
                fake.calls.append("synchronize")
                time.sleep(max(self.at - time.perf_counter_ns(), 0) / 1e9)

            def elapsed_time(self, other):
                assert self.query() and other.query()
                return (other.at - self.at) / 1e6

        class Graph:
            def replay(self):
                fake.calls.append(f"replay {self.size}")
                forward(self.device, self.size)

        @contextlib.contextmanager
        def graph(made, **options):
            self.capturing = made
            try:
                yield
            finally:
                self.capturing = None

        forward, current = cuda.CudaDevice._forward, Stream()

        def capturing_forward(device, size):
            if self.capturing:
                self.capturing.device, self.capturing.size = device, size
            forward(device, size)

        monkeypatch.setattr(cuda.CudaDevice, "_forward", capturing_forward)
        monkeypatch.setattr(cuda, "pinned_like", torch.zeros_like)
        for name, value in {
            "Stream": Stream,
            "Event": Event,
            "CUDAGraph": Graph,
            "graph": graph,
            "graph_pool_handle": object,
            "stream": contextlib.nullcontext,
            "current_stream": lambda device: current,
            "get_device_name": lambda device: "fake",
            "is_current_stream_capturing": lambda: False,
        }.items():
            monkeypatch.setattr(torch.cuda, name, value)
