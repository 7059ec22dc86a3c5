"""Under torchrun, rank 0 supervises and the other ranks are fork servers. This is how they meet."""

import json
import os
import signal
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from bench.host import process
from bench.processes.fork_server import inspection

_ASKED = "actorbench/asked"  # the key of a counter in torchrun's store


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    local_rank: int
    local_size: int

    @property
    def on_one_node(self) -> bool:
        return self.size == self.local_size


def world() -> World | None:
    """None for a local launch."""
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return World(*(int(os.environ[name]) for name in names))


def end_with_torchrun() -> None:
    process.end_with_parent(signal.SIGTERM)


def _store(limit_s: float) -> Any:
    inspection.prepare_environment()
    from torch import distributed

    store, _, _ = next(distributed.rendezvous("env://", timeout=timedelta(seconds=limit_s)))
    store.set_timeout(timedelta(seconds=limit_s))
    return store


class Directory:
    """Rank 0's side of the meeting. It may be hosting the store, so keep it until all have come.

    The store outlives a restart, and nodes do not agree on how many there have been. So each rank
    draws a new number, under which only a rank 0 that is listening now will answer it.
    """

    def __init__(self, port: int, token: bytes, limit_s: float) -> None:
        self._store, self._answered = _store(limit_s), 0
        self._answer = json.dumps([port, token.hex()])

    def answer_ranks(self) -> None:
        asked = self._store.add(_ASKED, 0)
        for number in range(self._answered + 1, asked + 1):
            self._store.set(f"{_ASKED}/{number}", self._answer)
        self._answered = asked


def look_up(limit_s: float) -> tuple[int, bytes]:
    """Rank 0's port and token."""
    store = _store(limit_s)
    port, token = json.loads(store.get(f"{_ASKED}/{store.add(_ASKED, 1)}"))
    return port, bytes.fromhex(token)
