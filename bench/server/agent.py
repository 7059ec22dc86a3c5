"""A server's agent: the benchmark's device, batcher and loop, for clients that come and go."""

import gc
import socket
import threading
from collections import deque
from functools import partial
from time import perf_counter_ns

import numpy as np
import torch

from bench.engine.activity import RUNNING_THE_MODEL, Activity, SetUp
from bench.engine.device_setup import open_device, slots_of
from bench.engine.log import BatchLog
from bench.engine.loop import LoopControl, serve
from bench.errors import BadInput
from bench.host import process
from bench.models.source import Given
from bench.plan.server import ServerPlan
from bench.roles.agent import batcher_of
from bench.server.recent import Recent
from bench.server.weights import Weights, check_updates_arrive
from bench.store.server_recording import Stamps
from bench.wire.handshake import Listener
from bench.wire.shm_server import ShmServer
from bench.wire.tcp_server import TcpServer

_FILES_OF_ITS_OWN = 200


class ServingAgent:
    """Made by the thread that then calls `serve`. The other methods are for other threads."""

    def __init__(
        self, plan: ServerPlan, given: Given, listener: Listener, weights_fd: int, set_up: SetUp
    ) -> None:
        spec = plan.engine
        if spec.clients + _FILES_OF_ITS_OWN > (files := process.raise_file_limit()):
            raise BadInput(
                f"{spec.clients:,} clients each need an open file, but the limit is {files:,}; "
                "raise `ulimit -n`, or lower observers or in_flight"
            )
        self.opened = open_device(spec, perf_counter_ns, set_up, given, is_strict=True)
        self.weights = Weights(self.opened.model, weights_fd)
        if not self.weights.fixed_because:
            with torch.inference_mode():
                check_updates_arrive(self.opened, spec, set_up)
        self.opened.model.generators.seed(spec.sampling_seed)
        self.slots = slots_of(spec, self.opened.device.signature)
        self._server: ShmServer | TcpServer
        if listener.sock.family == socket.AF_UNIX:
            self._server = ShmServer(listener, self.slots, perf_counter_ns)
            threading.Thread(target=self._server.watch_sockets, daemon=True).start()
        else:
            self._server = TcpServer(listener, self.slots, perf_counter_ns, plan.timeout_s)
        self._server.on_join = self._on_join
        self._server.on_leave = self._on_leave
        self._batcher = batcher_of(spec, self._server.table, joined=0)
        self._control, self._log, self._clients = LoopControl(), BatchLog(), 0
        self._updates: deque[tuple[int, int, int]] = deque()
        self._joins: deque[tuple[int, int, int]] = deque()
        self._recent = Recent()

    @torch.inference_mode()
    def serve(self) -> None:
        """Ends only by an exception."""
        gc.freeze()  # or a full collection would walk through all of torch, between two batches
        device = self.opened.device
        serve(self._server, self._batcher, device, self._log, perf_counter_ns, self._control)

    def hang_up(self) -> None:
        """A process that uses a GPU may take seconds to end, and clients should not wait for it."""
        self._server.acceptor.close()

    def activity(self) -> Activity:
        return Activity(RUNNING_THE_MODEL, self._control.progress)

    def update(self, extras: dict[str, np.ndarray]) -> int:
        """Load the staged weights and those extras between two batches. Returns their version."""
        is_done = threading.Event()
        self._control.between_batches.extend([partial(self._load_weights, extras), is_done.set])
        self._server.wake()
        is_done.wait()
        return self._server.version

    def take_stamps(self) -> Stamps:
        """Must be called now and then, to empty the log; and like `stats`, by one at a time."""
        log = self._log.take()
        self._recent.add(log["batches"], perf_counter_ns())
        updates = [self._updates.popleft() for _ in range(len(self._updates))]
        joins = [self._joins.popleft() for _ in range(len(self._joins))]
        return Stamps(self.opened.device.name, log, updates, joins)

    def stats(self) -> dict[str, float]:
        """As of the last `take_stamps`."""
        figures = self._recent.figures(perf_counter_ns())
        return figures | {"clients": self._clients, "version": self._server.version}

    def _load_weights(self, extras: dict[str, np.ndarray]) -> None:
        start_ns = perf_counter_ns()
        self.weights.load(extras)
        self._server.version += 1
        self._updates.append((self._server.version, start_ns, perf_counter_ns()))

    def _on_join(self, place: int) -> None:
        self._batcher.join()
        self._joins.append((place, self._server.acceptor.connections, perf_counter_ns()))
        self._clients += 1

    def _on_leave(self, place: int, error: Exception) -> None:
        def free() -> None:
            self._batcher.leave(place)
            self._server.vacate(place)
            self._clients -= 1

        # Its last request may be on the device, and that reply must not reach the next client.
        self._control.between_batches.append(free)
        self._server.wake()
