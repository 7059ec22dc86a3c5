"""The engine: it batches requests and answers them, for a benchmark and a `bench.Server` alike."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import torch

from bench.devices.protocol import Device
from bench.engine.activity import RUNNING_THE_MODEL, Activity
from bench.engine.batcher import Batcher
from bench.engine.log import BatchLog, Recent
from bench.engine.loop import LoopControl, serve
from bench.host.clock import Clock
from bench.host.process import freeze_objects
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
        device: Device,
        log: BatchLog,
        transport: AgentEnd,
        clock: Clock,
        clients_come_and_go: bool = False,
    ) -> None:
        self._device, self._log, self._transport, self._clock = device, log, transport, clock
        self._control, self._recent, self._stamps_lock = LoopControl(), Recent(), threading.Lock()
        self._batcher = Batcher(
            transport.table,
            max_states=spec.batch_limit,
            max_wait_ns=round(spec.server.max_wait_ms * 1e6),
            batch=spec.server.batch,
            joined=0 if clients_come_and_go else None,
        )
        self._clients = 0 if clients_come_and_go else spec.clients
        self._updates: deque[tuple[int, int, int]] = deque()
        self._joins: deque[tuple[int, int, int]] = deque()
        if clients_come_and_go:
            assert isinstance(transport, SocketServer)
            self._follow_clients(transport)

    @torch.inference_mode()
    def serve(self) -> None:
        """Returns after `stop`."""
        freeze_objects()  # or a full collection would walk through them all, between two batches
        serve(self._transport, self._batcher, self._device, self._log, self._clock, self._control)
        self._device.on_ready = lambda: None
        # In that thread, no call to wake the transport can be under way.
        self._device.in_model_thread(self._transport.close)

    def drain(self) -> None:
        """The load is ending, so a batch may never fill: wait no more."""
        self._batcher.max_wait_ns = 0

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

    def _follow_clients(self, transport: SocketServer) -> None:
        slots = transport.table.slots

        def join(index: int) -> None:
            self._batcher.join(slots.games)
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
