"""Run batches on a GPU: pinned buffers, and for overlap a stream each for the two copies."""

import bisect
import contextlib
import itertools
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch

from bench.devices.protocol import BufferPair, Device, Model
from bench.devices.rows import RecordTensor, bytes_of
from bench.errors import BadInput, is_out_of_memory
from bench.host.clock import Clock
from bench.host.device_clock import DeviceClock, between_ns

WARM_UP_RUNS = 3
_POLL_NS = 50_000  # CUDA cannot wake a thread that sleeps on something else
_MOST_CYCLES_PER_NS = 3  # of any GPU's clock
# Validating a distribution's arguments waits for the GPU, and a replay could not raise anyway.
_unvalidated = mock.patch.object(torch.distributions.Distribution, "_validate_args", False)


def padded_sizes(capacity: int, unit: int = 1) -> list[int]:
    """The sizes that get a graph, where a batch holds a multiple of `unit` states.

    They are 1, 2, 4 and 8 units, then steps of 8, and from 128 on 8 steps to each doubling. So
    past 64 units, no more than a ninth of a batch is padding.
    """
    sizes, size = [], 1
    while size * unit < capacity:
        sizes.append(size * unit)
        size += size if size < 8 else max(8, 1 << size.bit_length() - 4)
    return [*sizes, capacity]


def pinned_like(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, pin_memory=True)


class _Lane:
    """All that one batch uses on its way: memory on both sides, and the graphs that use it."""

    def __init__(self, model: Model, capacity: int, device: torch.device) -> None:
        self.states = RecordTensor.allocate(model.signature.state, capacity, device)
        self.replies = RecordTensor.allocate(model.signature.reply, capacity, device)
        self.host_states = pinned_like(self.states.raw)
        self.host_replies = pinned_like(self.replies.raw)
        self.uploaded, self.computed = torch.cuda.Event(), torch.cuda.Event()
        self.graphs: dict[int, Any] = {}
        self._views: dict[int, list[torch.Tensor]] = {}

    def views(self, count: int) -> list[torch.Tensor]:
        if count not in self._views:
            blocks = (self.host_states, self.states.raw, self.replies.raw, self.host_replies)
            self._views[count] = [block[:count] for block in blocks]
        return self._views[count]


class _Ticket:
    """The CUDA events that time one batch. Later batches reuse them."""

    def __init__(self) -> None:
        # Before the states are copied, around the model, and after the replies are copied.
        self.first, self.start, self.end, self.done = (
            torch.cuda.Event(enable_timing=True) for _ in range(4)
        )
        self.submitted_ns = 0
        self.unfinished_ns = 0  # when the host last found it not done


class CudaDevice(Device):
    """Made and used by one thread, whose current device is `device`."""

    def __init__(
        self, model: Model, capacity: int, clock: Clock, device: torch.device, pairs: int = 1
    ) -> None:
        self.name, self.description = str(device), torch.cuda.get_device_name(device)
        self.signature, self.on_ready = model.signature, lambda: None
        self._call, self._clock = model.call, clock
        self._lanes = [_Lane(model, capacity, device) for _ in range(pairs)]
        self.buffers = [
            BufferPair(bytes_of(lane.host_states), bytes_of(lane.host_replies))
            for lane in self._lanes
        ]
        self._overlaps = pairs > 1
        self._compute = self._upload = self._download = torch.cuda.current_stream(device)
        if self._overlaps:
            self._upload, self._download = torch.cuda.Stream(), torch.cuda.Stream()
        # One more than can be under way, since each batch is timed from the one before it.
        self._tickets = deque(_Ticket() for _ in range(pairs + 1))
        self._device_clock = DeviceClock()
        self._last_end_ns = 0
        self._compute.synchronize()  # the lanes' memory is zeroed before another stream writes it

    def submit(self, buffer: int, count: int, in_place_at: int | None = None) -> _Ticket:
        lane, ticket = self._lanes[buffer], self._tickets[0]
        host_states, states, replies, host_replies = lane.views(count)
        ticket.submitted_ns = ticket.unfinished_ns = self._clock()
        ticket.first.record(self._upload)
        if self._overlaps:
            self._copy_on(self._upload, states, host_states)
            lane.uploaded.record(self._upload)
            self._compute.wait_event(lane.uploaded)
        else:
            states.copy_(host_states, non_blocking=True)
        self._launch(lane, count, ticket)
        if self._overlaps:
            lane.computed.record(self._compute)
            self._download.wait_event(lane.computed)
            self._copy_on(self._download, host_replies, replies)
        else:
            host_replies.copy_(replies, non_blocking=True)
        ticket.done.record(self._download)
        self._tickets.rotate(-1)  # only now, so that a batch that fails uses none up
        return ticket

    def ready(self, ticket: _Ticket) -> bool:
        now_ns = self._clock()
        if ticket.done.query():
            return True
        ticket.unfinished_ns = now_ns
        return False

    def patience_ns(self, ticket: _Ticket) -> int:
        return _POLL_NS

    def wait(self, ticket: _Ticket) -> tuple[int, int]:
        must_wait = not self.ready(ticket)
        if must_wait:
            ticket.done.synchronize()
        seen_ns, done = self._clock(), ticket.done
        earliest_ns = max(
            ticket.submitted_ns + between_ns(ticket.first, done), ticket.unfinished_ns
        )
        self._device_clock.observe(done, earliest_ns, seen_ns, was_awaited=must_wait)
        start_ns = self._device_clock.time_of(
            ticket.start, max(ticket.submitted_ns, self._last_end_ns)
        )
        end_ns = self._last_end_ns = min(start_ns + between_ns(ticket.start, ticket.end), seen_ns)
        return start_ns, end_ns

    def made_current(self) -> AbstractContextManager[object]:
        return torch.cuda.stream(self._compute)

    def run_back_to_back(self, count: int, calls: int) -> None:
        lane = self._lanes[0]
        graph, inputs = lane.graphs.get(self.padded(count)), lane.states.read(count)
        for _ in range(calls):
            if graph is None:
                self._call(inputs)
            else:
                graph.replay()
        self._compute.synchronize()

    @_unvalidated
    def kernels_ns(self, count: int, launching_ns: int) -> int | None:
        """About what a graph would take: the model's time if the GPU never waits for a launch.

        The GPU pauses until all is queued. That fails, and gives None, for a model that waits for
        the GPU or has more kernels than the driver queues. A trial capture would say more, but
        one that fails can end the process.
        """
        torch.cuda._sleep(2 * launching_ns * _MOST_CYCLES_PER_NS)
        ticket = self.submit(0, count)
        was_queued = not ticket.start.query()
        start_ns, end_ns = self.wait(ticket)
        return end_ns - start_ns if was_queued else None

    @_unvalidated
    def capture(self, sizes: list[int], on_each: Callable[[], None] = lambda: None) -> None:
        """Make a graph for each size. Padding rows keep earlier states, which are valid ones.

        No stream waits for another here: a plain `copy_` blocks, and `torch.cuda.graph` begins by
        synchronising the whole device.
        """
        side = torch.cuda.Stream()
        # Graphs run one at a time and copy their results out, so they can share their memory.
        pool = torch.cuda.graph_pool_handle()
        for lane in self._lanes:
            lane.states.raw.copy_(lane.host_states)
        for size, lane in itertools.product(sorted(sizes, reverse=True), self._lanes):
            with torch.cuda.stream(side):
                for _ in range(WARM_UP_RUNS):
                    self._forward(lane, size)
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, pool, side, capture_error_mode="thread_local"):
                    self._forward(lane, size)
            except RuntimeError as error:
                # Ending a failed capture raises too, and hides the first error.
                cause = error.__context__ or error
                self._leave_failed_capture()
                if is_out_of_memory(cause):
                    raise cause from None
                raise _cannot_capture(cause) from None
            lane.graphs[size] = graph
            on_each()
        rising = sorted(sizes)
        self.padded = lambda count: rising[bisect.bisect_left(rising, count)]

    def _leave_failed_capture(self) -> None:
        """Torch may still be on the capture's stream, with a generator that can draw no more until
        a capture has ended well. A server's other models need both.
        """
        torch.cuda.set_stream(self._compute)
        with contextlib.suppress(RuntimeError), torch.cuda.stream(torch.cuda.Stream()):
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")
            self._lanes[0].replies.raw.zero_()
            graph.capture_end()

    def _copy_on(self, stream: Any, target: torch.Tensor, source: torch.Tensor) -> None:
        """`with torch.cuda.stream` would cost twice what the copy does."""
        torch.cuda.set_stream(stream)
        try:
            target.copy_(source, non_blocking=True)
        finally:
            torch.cuda.set_stream(self._compute)

    def _launch(self, lane: _Lane, count: int, ticket: _Ticket) -> None:
        if lane.graphs:
            graph = lane.graphs[self.padded(count)]
            ticket.start.record(self._compute)
            graph.replay()
            ticket.end.record(self._compute)
        else:
            inputs = lane.states.read(count)
            ticket.start.record(self._compute)
            outputs = self._call(inputs)
            ticket.end.record(self._compute)
            lane.replies.write(count, outputs)

    def _forward(self, lane: _Lane, count: int) -> None:
        lane.replies.write(count, self._call(lane.states.read(count)))


def _cannot_capture(cause: BaseException) -> BadInput:
    first_line = str(cause).strip().partition("\n")[0]
    return BadInput(
        f"the model cannot be captured in a CUDA graph: {first_line}. A captured model may not "
        "wait for the GPU, as .item(), .cpu(), `if tensor:` and Normal's sample() do, "
        "nor make a tensor from Python's numbers, as Normal(mean, 0.1) does; remove those, or "
        "use --cuda_graphs False"
    )
