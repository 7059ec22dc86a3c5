"""`--transport local`: a client with no server, which runs its own requests as a batch."""

import contextlib
import time
from typing import Any

import torch

from bench.devices.protocol import Device
from bench.engine.batcher import ALL_IN
from bench.engine.log import BatchLog
from bench.engine.pipeline import Pipeline
from bench.host.clock import Clock
from bench.wire.layout import Buffer
from bench.wire.slots import Slots, SlotTable


class LocalClient:
    """With overlap, a batch starts as soon as it has `max_requests`, while the observer thinks."""

    def __init__(
        self, slots: Slots, max_requests: int, device: Device, log: BatchLog, clock: Clock
    ) -> None:
        self._slots, self._max_requests, self._clock = slots, max_requests, clock
        self._device, self._kind = device, "cuda" if device.name.startswith("cuda") else "cpu"
        self._table = SlotTable(slots)
        self._pipeline = Pipeline(self._table, device, self._deliver, log, clock)
        self._overlaps = self._pipeline.depth > 1
        self._waiting: list[int] = []
        self._answered: list[int] = []  # the games of the last batch
        self._replies = [b""] * slots.games

    def send(self, game: int, states: bytes) -> None:
        self._table.views[game][: len(states)] = states
        self._table.sizes[game] = len(states) // self._slots.state_bytes
        self._table.read_ns[game] = self._clock()
        self._waiting.append(game)

    def flush(self) -> None:
        if self._overlaps and len(self._waiting) >= self._max_requests:
            self._start_if_room()

    def poll(self, timeout_ns: int | None) -> list[int]:
        if self._waiting:
            self._start_if_room()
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

    def _start_if_room(self) -> None:
        if len(self._pipeline.running) == self._pipeline.depth:
            return
        games = self._waiting[: self._max_requests]
        del self._waiting[: self._max_requests]
        states = 0
        for game in games:
            states += self._table.sizes[game]
        self._pipeline.start((games, states, ALL_IN), self._clock(), 0)

    def _deliver(self, games: list[int], replies: memoryview) -> list[int]:
        data, start = bytes(replies), 0
        for game in games:
            end = start + self._table.sizes[game] * self._slots.reply_bytes
            self._replies[game], start = data[start:end], end
        self._answered = games
        return [self._clock()] * len(games)
