"""The one serving loop, for every transport and device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.devices.protocol import Device
from bench.engine.batcher import Batcher
from bench.engine.log import BatchLog
from bench.engine.pipeline import Pipeline
from bench.host.clock import Clock
from bench.wire.transport import AgentEnd


@dataclass
class LoopControl:
    """Shared with another thread, which can see that the loop is not stuck, and can end it."""

    progress: int = 0
    should_stop: bool = False
    # The loop calls and removes these, in order, at its next moment with no batch on the device.
    between_batches: deque[Callable[[], object]] = field(default_factory=deque)


def serve(
    transport: AgentEnd,
    batcher: Batcher,
    device: Device,
    log: BatchLog,
    clock: Clock,
    control: LoopControl,
) -> None:
    """Call it under `torch.inference_mode`, in the thread that made the device.

    A device with one pair of buffers is full as soon as a batch starts, so the loop gathers, runs
    and replies in turn. With two, it reads and gathers the next batch while one runs.
    """
    pipeline = Pipeline(transport.table, device, transport.reply, log, clock)
    running, between_batches = pipeline.running, control.between_batches
    device.on_ready = transport.wake
    transport.may_yield = pipeline.depth == 1
    timeout_ns, enough, read_beside_ns = 0, 1, 0
    while not control.should_stop:
        if running:
            read_beside_ns += _read_beside_device(transport, batcher, timeout_ns, enough, clock)
            if pipeline.oldest_is_ready():
                batcher.release(pipeline.answer_oldest())
        else:
            control.progress += 1
            batcher.add(transport.poll(timeout_ns, enough))

        if between_batches:
            while running:
                batcher.release(pipeline.answer_oldest())
            for _ in range(len(between_batches)):
                between_batches.popleft()()

        now_ns = clock()
        if batch := batcher.close(now_ns, pipeline.needed_at_ns() if running else 0):
            control.progress += 1
            pipeline.start(batch, now_ns, transport.waited_ns, read_beside_ns)
            transport.waited_ns = read_beside_ns = 0
            if len(running) == pipeline.depth:
                batcher.release(pipeline.answer_oldest())
            now_ns = clock()

        if running:
            timeout_ns, enough = batcher.wait(now_ns, pipeline.needed_at_ns())
            timeout_ns = min(timeout_ns, pipeline.patience_ns())
        else:
            timeout_ns, enough = batcher.wait(now_ns)


def _read_beside_device(
    transport: AgentEnd, batcher: Batcher, timeout_ns: int, enough: int, clock: Clock
) -> int:
    """Poll while a batch runs. Returns the time spent on reading requests.

    This sleep is left out of `waited_ns`, which is to explain why the device was idle.
    """
    waited_ns, before_ns = transport.waited_ns, clock()
    arrived = transport.poll(timeout_ns, enough)
    batcher.add(arrived)
    slept_ns, transport.waited_ns = transport.waited_ns - waited_ns, waited_ns
    return clock() - before_ns - slept_ns if arrived else 0
