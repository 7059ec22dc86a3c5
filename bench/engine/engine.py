"""The engine: it batches requests and answers them, for a benchmark and a `bench.Server` alike."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from bench.devices.protocol import Device
from bench.engine.activity import RUNNING_THE_MODEL, Activity
from bench.engine.log import BatchLog, Recent
from bench.engine.loop import LoopControl, serve
from bench.engine.pipeline import Lane, Pipeline
from bench.engine.scheduler import Scheduler
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.store.server_recording import Stamps
from bench.wire.socket_server import SocketServer
from bench.wire.transport import AgentEnd

T = TypeVar("T")


class Engine:
    """The thread that made the device calls `serve`. Any thread may call the other methods.

    A benchmark's clients are known in advance, and one that leaves is an error. With
    `clients_come_and_go`, a batch waits only for those that have joined.
    """

    def __init__(
        self,
        spec: EngineSpec,
        copies: list[Device],
        log: BatchLog,
        transport: AgentEnd,
        clock: Clock,
        clients_come_and_go: bool = False,
    ) -> None:
        self._device, self._log, self._transport, self._clock = copies[0], log, transport, clock
        self._control, self._recent, self._stamps_lock = LoopControl(), Recent(), threading.Lock()
        self._scheduler = Scheduler(spec.server, spec.is_open_loop)
        self._pipeline, table = Pipeline(len(copies[0].buffers), log, clock), transport.table
        if clients_come_and_go:
            self._batcher = self._scheduler.add_model(0, table, spec.batch_limit)
            self._add = self._batcher.add
        else:
            self._add = self._scheduler.add_copies(len(copies), table, spec.batch_limit)
        for model, device in enumerate(copies):
            batcher, device.on_ready = self._scheduler.batchers[model], transport.wake
            self._pipeline.lanes[model] = Lane(device, table, batcher, transport.reply)
        self._clients = 0 if clients_come_and_go else spec.clients
        self._updates: deque[tuple[int, int, int]] = deque()
        self._joins: deque[tuple[int, int, int]] = deque()
        if clients_come_and_go:
            assert isinstance(transport, SocketServer)
            self._follow_clients(transport)

    def serve(self) -> None:
        """Call it under `torch.inference_mode`. It returns after `stop`."""
        waiter, control = self._transport, self._control
        serve(waiter, self._receive, self._scheduler, self._pipeline, self._clock, control)
        for lane in self._pipeline.lanes.values():
            lane.device.on_ready = lambda: None
        # In that thread, no call to wake the transport can be under way.
        self._device.in_model_thread(self._transport.close)

    def drain(self) -> None:
        """The load is ending, so a batch may never fill: wait no more."""
        self._scheduler.stop_waiting()

    def stop(self) -> None:
        self._control.should_stop = True

    def activity(self) -> Activity:
        return Activity(RUNNING_THE_MODEL, self._control.progress)

    def between_batches(self, work: Callable[[], T]) -> Future[T]:
        """Have the loop do that, in order of these calls, once no batch is on the device."""
        result: Future[T] = Future()
        self._control.between_batches.append(lambda: result.set_result(work()))
        self._transport.wake()
        return result

    def update(self, load_weights: Callable[[], object]) -> Future[int]:
        """Its result is the version of the new weights, once every later batch will use them."""

        def swap() -> int:
            start_ns = self._clock()
            load_weights()
            self._transport.version += 1
            self._updates.append((self._transport.version, start_ns, self._clock()))
            return self._transport.version

        return self.between_batches(swap)

    def take_stamps(self, keep: Callable[[Stamps], object]) -> dict[str, float]:
        """Empty the log into `keep`, and return the figures of the last few seconds."""
        with self._stamps_lock:
            log, now_ns = self._log.take(), self._clock()
            keep(Stamps(self._device.name, log, _take_all(self._updates), _take_all(self._joins)))
            self._recent.add(log["batches"], now_ns)
            figures = self._recent.figures(now_ns)
        return figures | {"clients": self._clients, "version": self._transport.version}

    def _receive(self, timeout_ns: int, enough: int) -> bool:
        slots = self._transport.poll(timeout_ns, enough)
        self._add(slots)
        return bool(slots)

    def _follow_clients(self, transport: SocketServer) -> None:
        slots = transport.table.slots

        def join(index: int) -> None:
            for slot in range(slots.count)[slots.of(index)]:
                self._batcher.join(slot)
            self._clients += 1
            self._joins.append((index, transport.acceptor.connections, self._clock()))

        def free(index: int) -> None:
            for slot in range(slots.count)[slots.of(index)]:
                self._batcher.leave(slot)
            transport.vacate(index)
            self._clients -= 1

        transport.on_join = join
        # Its last request may be on the device, and that reply must not reach the next client.
        transport.on_leave = lambda index, error: self.between_batches(lambda: free(index))


def _take_all(items: deque[T]) -> list[T]:
    """Another thread may be adding more."""
    return [items.popleft() for _ in range(len(items))]
