"""Under torchrun, rank 0 supervises and the other ranks are fork servers. This is how they meet."""

import itertools
import json
import os
import signal
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from bench.host import process
from bench.processes.fork_server import inspection

_meetings = itertools.count()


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


def _meeting_place(limit_s: float) -> tuple[Any, str]:
    inspection.prepare_environment()
    from torch import distributed

    store, _, _ = next(distributed.rendezvous("env://", timeout=timedelta(seconds=limit_s)))
    store.set_timeout(timedelta(seconds=limit_s))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    return store, f"actorbench/{attempt}/{next(_meetings)}"


def publish(port: int, token: str, limit_s: float) -> object:
    """Returns the store, which rank 0 may be hosting: keep it until every rank has come."""
    store, key = _meeting_place(limit_s)
    store.set(key, json.dumps([port, token]))
    return store


def look_up(limit_s: float) -> tuple[int, str]:
    """The port and token that rank 0 publishes."""
    store, key = _meeting_place(limit_s)
    port, token = json.loads(store.get(key))
    return port, token
