"""`--transport local`: a client with no server, which runs its own requests as one batch."""

import time

from bench.host.clock import Clock
from bench.roles.model_runner import ModelRunner
from bench.serving.batcher import ALL_IN
from bench.serving.layout import Buffer
from bench.serving.loop import BatchRunner
from bench.serving.transports.protocol import Reply, Request


class LocalClient:
    def __init__(self, model: ModelRunner, clock: Clock) -> None:
        self._runner, self._clock = BatchRunner(model.device, model.log, clock), clock
        self._state_bytes = model.device.signature.state.nbytes
        self._waiting: list[Request] = []
        self._replies: list[Reply] = []

    def send(self, game: int, states: bytes) -> None:
        self._waiting.append((game, states, len(states) // self._state_bytes, self._clock()))

    def poll(self, timeout_ns: int | None) -> list[Reply]:
        if not self._waiting:
            time.sleep((timeout_ns or 0) / 1e9)
            return []
        requests, self._waiting = self._waiting, []
        self._runner.run(requests, ALL_IN, self._clock(), 0, self._deliver)
        return self._replies

    def close(self) -> None:
        pass

    def _deliver(self, games: list[int], rows: list[Buffer]) -> list[int]:
        self._replies = [(game, bytes(row)) for game, row in zip(games, rows)]
        return [self._clock()] * len(games)
