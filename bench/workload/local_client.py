"""`--transport local`: a client with no server, which runs its own requests as a batch."""

import contextlib
import time
from collections.abc import Callable
from typing import Any

import torch

from bench.devices.protocol import Device
from bench.engine.batcher import ALL_IN
from bench.engine.log import BatchLog
from bench.engine.pipeline import Lane, Pipeline
from bench.engine.scheduler import Scheduler
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.plan.settings import ServerSettings
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable

_NEVER = 1 << 63


class LocalClient:
    """With overlap, a batch starts as soon as it is full, while the observer thinks."""

    def __init__(
        self, spec: EngineSpec, slots: Slots, copies: list[Device], log: BatchLog, clock: Clock
    ) -> None:
        self._slots, self._clock, self._device = slots, clock, copies[0]
        self._kind = "cuda" if self._device.name.startswith("cuda") else "cpu"
        self._table = table = SlotTable(slots)
        self._pipeline = Pipeline(len(self._device.buffers), log, clock)
        self._overlaps = self._pipeline.depth > 1
        self._scheduler = Scheduler(ServerSettings(max_wait_ms=0))
        self._add = self._scheduler.add_copies(len(copies), table, spec.batch_limit)
        for model, device in enumerate(copies):
            batcher = self._scheduler.batchers[model]
            self._pipeline.lanes[model] = Lane(device, table, batcher, self._deliver)
        self._answered: list[int] = []  # the games of the last batch
        self._replies = [b""] * slots.games
        self._update: Callable[[], int] | None = None

    def update_before_next_batch(self, update: Callable[[], int]) -> None:
        """`update` loads new weights, and returns their version."""
        self._update = update

    def send(self, game: int, states: bytes) -> None:
        self._table.views[game][: len(states)] = states
        self._table.sizes[game] = len(states) // self._slots.state_bytes
        self._table.read_ns[game] = self._clock()
        self._add([game])

    def flush(self) -> None:
        if self._overlaps:
            self._start_if_room(not_before_ns=_NEVER)

    def poll(self, timeout_ns: int | None) -> list[int]:
        self._start_if_room(not_before_ns=0)
        if not self._pipeline.running:
            time.sleep((timeout_ns or 0) / 1e9)
            return []
        self._pipeline.answer_oldest()
        return self._answered

    def poll_for_a_worker(self, timeout_ns: int | None) -> list[int]:
        """The model runs as an agent runs it, whatever the worker's thread has set for itself."""
        precision: Any = contextlib.nullcontext()
        if torch.is_autocast_enabled(self._kind):
            precision = torch.autocast(self._kind, enabled=False)
        with torch.inference_mode(), precision, self._device.made_current():
            return self.poll(timeout_ns)

    def reply(self, game: int) -> Buffer:
        return self._replies[game]

    def close(self) -> None:
        pass

    def _start_if_room(self, not_before_ns: int) -> None:
        if self._update:
            if self._pipeline.running:
                return
            self._pipeline.set_version(self._update())
            self._update = None
        if len(self._pipeline.running) < self._pipeline.depth:
            now_ns = self._clock()
            if batch := self._scheduler.close(now_ns, not_before_ns):
                games, states, _, model = batch  # an observer never waits for requests of its own
                self._pipeline.start((games, states, ALL_IN, model), now_ns, 0)

    def _deliver(self, games: list[int], replies: memoryview) -> list[int]:
        data, start = bytes(replies), 0
        for game in games:
            end = start + self._table.sizes[game] * self._slots.reply_bytes
            self._replies[game], start = data[start:end], end
        self._answered = games
        return [self._clock()] * len(games)
