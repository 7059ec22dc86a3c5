"""The one serving loop, for every transport and device."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from bench.engine.pipeline import Pipeline
from bench.engine.scheduler import Scheduler
from bench.host.clock import Clock
from bench.wire.transport import Waiter

# Sleeps as `Waiter.wait` does, hands new requests to their batchers, and says if there were any.
Receive = Callable[[int, int], bool]


@dataclass
class LoopControl:
    """Shared with another thread, which can see that the loop is not stuck, and can end it."""

    progress: int = 0
    should_stop: bool = False
    # The loop calls and removes these, in order, at its next moment with no batch on the device.
    between_batches: deque[Callable[[], object]] = field(default_factory=deque)


def serve(
    waiter: Waiter,
    receive: Receive,
    scheduler: Scheduler,
    pipeline: Pipeline,
    clock: Clock,
    control: LoopControl,
) -> None:
    """A pipeline of depth 1 is full as soon as a batch starts, so the loop gathers, runs and
    replies in turn. With 2, it reads and gathers the next batch while one runs.
    """
    running, between_batches = pipeline.running, control.between_batches
    waiter.may_yield = pipeline.depth == 1
    timeout_ns, enough, read_during_forward_ns = 0, 1, 0
    while not control.should_stop:
        if running:
            read_during_forward_ns += _receive_during_forward(
                waiter, receive, timeout_ns, enough, clock
            )
            if pipeline.oldest_is_ready():
                pipeline.answer_oldest()
        else:
            control.progress += 1
            receive(timeout_ns, enough)

        if between_batches:
            pipeline.finish()
            for _ in range(len(between_batches)):
                between_batches.popleft()()

        now_ns = clock()
        if batch := scheduler.close(now_ns, pipeline.needed_at_ns() if running else 0):
            control.progress += 1
            pipeline.start(batch, now_ns, waiter.waited_ns, read_during_forward_ns)
            waiter.waited_ns = read_during_forward_ns = 0
            if len(running) == pipeline.depth:
                pipeline.answer_oldest()
            now_ns = clock()

        if running:
            timeout_ns, enough = scheduler.wait(now_ns, pipeline.needed_at_ns())
            timeout_ns = min(timeout_ns, pipeline.patience_ns())
        else:
            timeout_ns, enough = scheduler.wait(now_ns, 0)


def _receive_during_forward(
    waiter: Waiter, receive: Receive, timeout_ns: int, enough: int, clock: Clock
) -> int:
    """Receive while a batch runs. Returns the time spent on reading requests.

    This sleep is left out of `waited_ns`, which is to explain why the device was idle.
    """
    waited_ns, before_ns = waiter.waited_ns, clock()
    has_any = receive(timeout_ns, enough)
    slept_ns, waiter.waited_ns = waiter.waited_ns - waited_ns, waited_ns
    return clock() - before_ns - slept_ns if has_any else 0
