"""The engine: it batches requests and answers them, for a benchmark and a `bench.Server` alike."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TypeVar

from bench.devices.protocol import Device
from bench.engine.activity import RUNNING_THE_MODEL, Activity
from bench.engine.example import Example
from bench.engine.faults import Faults, GuardedLane
from bench.engine.log import BatchLog
from bench.engine.loop import LoopControl, serve
from bench.engine.pace import Sender
from bench.engine.pipeline import Lane, Pipeline
from bench.engine.scheduler import Scheduler
from bench.errors import Declined
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.wire.socket_server import SocketServer
from bench.wire.transport import AgentEnd, Waiter

T = TypeVar("T")
_FAR_FUTURE_NS = 1 << 62


class Engine:
    """A loop over lanes, each of which is one model.

    Call `serve` on the thread that made the devices. Add and remove models on that thread too,
    either before `serve` or through `between_batches`. Any thread may call the other methods.
    """

    def __init__(self, spec: EngineSpec, waiter: Waiter, log: BatchLog, clock: Clock) -> None:
        self._waiter, self._clock, self._control = waiter, clock, LoopControl()
        self._scheduler = Scheduler(spec.server, spec.is_open_loop)
        self._pipeline = Pipeline(2 if spec.server.overlap else 1, log, clock)
        # For each transport, what takes its new requests.
        self._sources: dict[AgentEnd, Callable[[list[int]], None]] = {}
        self._joining: deque[Callable[[], None]] = deque()
        self._faults = Faults(self._pipeline, clock, self._run_next, self._advance)

    def add_copies(self, transport: AgentEnd, copies: list[Device], max_states: int) -> None:
        """Add a benchmark's model, or its copies. Its clients are fixed, and failures are fatal."""
        self._sources[transport] = self._scheduler.add_copies(
            len(copies), transport.table, max_states
        )
        for model, device in enumerate(copies):
            self._add(
                Lane(device, transport.table, self._scheduler.batchers[model], transport.reply)
            )

    def add_model(
        self,
        number: int,
        name: str,
        device: Device,
        transport: SocketServer,
        max_states: int,
        on_left: Callable[[int], None],
    ) -> GuardedLane:
        """For a server: clients come and go, and a failure stays with its request."""
        example = Example(device, name)
        batcher = self._scheduler.add_model(number, transport.table, max_states)
        lane, faults = GuardedLane(name, device, transport, batcher, example), self._faults

        def add(slots: list[int]) -> None:
            """Clients that keep failing are suspects. `Faults` holds theirs, to run them alone."""
            batcher.add(faults.without_suspects(lane, slots) if lane.history.suspects else slots)

        def free(slot: int) -> None:
            if number in self._pipeline.lanes:
                if not faults.forget(lane, slot):
                    batcher.leave(slot)
                on_left(slot)

        # Free a slot only between batches, or the old client's reply could reach the next one.
        transport.on_leave = lambda slot, error: self.between_batches(partial(free, slot))
        self._pipeline.on_failure, self._sources[transport] = faults.note, add
        self._add(lane)
        return lane

    def remove_model(self, lane: GuardedLane) -> None:
        """The requests that wait for it are answered first."""
        self._receive(0, 1)
        while batch := lane.batcher.close(_FAR_FUTURE_NS):
            self._faults.run(batch)
        self._faults.answer_held(lane)
        lane.end.dismiss()
        self._scheduler.remove_model(lane.batcher.model)
        del self._sources[lane.end], self._pipeline.lanes[lane.batcher.model]

    def join(self, lane: GuardedLane, slot: int, sender: Sender) -> None:
        """Call it before that client can send anything."""
        self._joining.append(partial(lane.batcher.join, slot, sender))

    def waiting(self, lane: GuardedLane) -> int:
        """How many requests the loop has taken, and not yet put into a batch."""
        return len(lane.batcher.waiting) + sum(each is lane for each, _ in list(self._faults.held))

    def serve(self) -> None:
        """Call it under `torch.inference_mode`. It returns after `stop`."""
        pipeline = self._pipeline
        serve(self._waiter, self._receive, self._scheduler, pipeline, self._clock, self._control)
        pipeline.finish()
        for lane in pipeline.lanes.values():
            lane.device.on_ready = lambda: None
            lane.device.in_model_thread(lambda: None)  # waits for any running `on_ready`
        for transport in self._sources:
            transport.close()

    def drain(self) -> None:
        """The load is ending, so a batch may never fill: wait no more."""
        self._scheduler.stop_waiting()

    def stop(self) -> None:
        self._control.should_stop = True

    def activity(self) -> Activity:
        return Activity(RUNNING_THE_MODEL, self._control.progress)

    def between_batches(self, work: Callable[[], T]) -> Future[T]:
        """Have the loop do that, in order of these calls, once no batch is on the device.

        A `Declined` error goes to the caller. Any other ends the engine.
        """
        result: Future[T] = Future()

        def do() -> None:
            try:
                result.set_result(work())
            except Declined as declined:
                result.set_exception(declined.reason)

        self._control.between_batches.append(do)
        self._waiter.wake()
        return result

    def update(self, load: Callable[[], int]) -> Future[None]:
        """For a benchmark's learner: `load` brings in new weights, and returns their version."""
        return self.between_batches(lambda: self._pipeline.set_version(load()))

    def _add(self, lane: Lane) -> None:
        self._pipeline.lanes[lane.batcher.model], lane.device.on_ready = lane, self._waiter.wake

    def _receive(self, timeout_ns: int, enough: int) -> bool:
        self._waiter.wait(timeout_ns, enough)
        has_any = False
        for transport, add in self._sources.items():
            slots = transport.take()
            while self._joining:  # only now, since one of these requests may be a newcomer's
                self._joining.popleft()()
            if slots:
                add(slots)
                has_any = True
        if self._faults.held:
            self._faults.plan_trial()
        return has_any

    def _run_next(self, work: Callable[[], None]) -> None:
        self._control.between_batches.appendleft(work)
        self._waiter.wake()

    def _advance(self) -> None:
        self._control.progress += 1
