"""Run a batch on a GPU: pinned buffers, events anchored to the host's clock, one synchronise."""

import bisect
from typing import Any

import torch

from bench.errors import BadInput
from bench.host.clock import Clock
from bench.serving.devices.protocol import BufferPair, Model
from bench.serving.devices.rows import Rows, bytes_of

WARM_UP_RUNS = 3


def padded_sizes(capacity: int) -> list[int]:
    """The powers of two below `capacity`, and `capacity`."""
    return [1 << bit for bit in range((capacity - 1).bit_length())] + [capacity]


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True)


class CudaDevice:
    """Made and used by one thread, whose current device is `device`."""

    def __init__(self, model: Model, capacity: int, clock: Clock, device: torch.device) -> None:
        self.name, self.description = str(device), torch.cuda.get_device_name(device)
        self.signature = model.signature
        self._call, self._clock = model.call, clock
        self._states = Rows(model.signature.state, capacity, device)
        self._replies = Rows(model.signature.reply, capacity, device)
        self._host_states = pinned_like(self._states.raw)
        self._host_replies = pinned_like(self._replies.raw)
        self.buffers = [BufferPair(bytes_of(self._host_states), bytes_of(self._host_replies))]
        self._stream = torch.cuda.current_stream(device)
        self._anchor, self._start, self._end = (
            torch.cuda.Event(enable_timing=True) for _ in range(3)
        )
        self._copies: dict[int, list[torch.Tensor]] = {}
        self._sizes: list[int] = []
        self._graphs: dict[int, Any] = {}
        self._stream.synchronize()

    def submit(self, buffer: int, count: int) -> int:
        """The ticket is the host's clock at the anchor."""
        host_states, states, replies, host_replies = self._views(count)
        stream = self._stream
        # The stream is idle, so the anchor fires now. GPU clocks drift: each batch has its own.
        anchor_ns = self._clock()
        self._anchor.record(stream)
        states.copy_(host_states, non_blocking=True)
        if self._graphs:
            graph = self._graphs[self.padded(count)]
            self._start.record(stream)
            graph.replay()
            self._end.record(stream)
        else:
            inputs = self._states.read(count)
            self._start.record(stream)
            outputs = self._call(inputs)
            self._end.record(stream)
            self._replies.write(count, outputs)
        host_replies.copy_(replies, non_blocking=True)
        return anchor_ns

    def ready(self, anchor_ns: int) -> bool:
        return self._stream.query()

    def wait(self, anchor_ns: int) -> tuple[int, int]:
        self._stream.synchronize()
        start_ns = anchor_ns + int(self._anchor.elapsed_time(self._start) * 1e6)
        end_ns = anchor_ns + int(self._anchor.elapsed_time(self._end) * 1e6)
        return start_ns, end_ns

    def close(self) -> None:
        self._stream.synchronize()
        self._graphs.clear()

    def padded(self, count: int) -> int:
        return self._sizes[bisect.bisect_left(self._sizes, count)] if self._sizes else count

    def run_back_to_back(self, count: int, calls: int) -> None:
        graph, inputs = self._graphs.get(self.padded(count)), self._states.read(count)
        for _ in range(calls):
            if graph is None:
                self._call(inputs)
            else:
                graph.replay()
        self._stream.synchronize()

    def capture(self, sizes: list[int]) -> None:
        """Make a graph for each size. Padding rows keep earlier states, which are valid ones."""
        self._states.raw.copy_(self._host_states)
        side = torch.cuda.Stream()
        # Graphs never overlap and copy their results out, so they can share their memory.
        pool = torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):
            side.wait_stream(self._stream)
            with torch.cuda.stream(side):
                for _ in range(WARM_UP_RUNS):
                    self._forward(size)
            self._stream.wait_stream(side)
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
                    self._forward(size)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:
                # Ending a failed capture raises too, and hides the first error.
                cause = str(error.__context__ or error).strip().partition("\n")[0]
                raise BadInput(
                    f"the model cannot be captured in a CUDA graph: {cause}. A captured model may "
                    "not wait for the GPU, as .item(), .cpu(), `if tensor:` and Categorical's "
                    "validation do; remove those, or use --cuda_graphs False"
                ) from None
            self._graphs[size] = graph
        self._sizes = sorted(sizes)

    def _forward(self, count: int) -> None:
        self._replies.write(count, self._call(self._states.read(count)))

    def _views(self, count: int) -> list[torch.Tensor]:
        views = self._copies.get(count)
        if views is None:
            blocks = (self._host_states, self._states.raw, self._replies.raw, self._host_replies)
            views = self._copies[count] = [block[:count] for block in blocks]
        return views
