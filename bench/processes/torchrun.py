"""Under torchrun, rank 0 supervises and every other rank is a keeper. This is how they meet."""

import contextlib
import itertools
import json
import os
import signal
import socket
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from bench.errors import BadInput
from bench.host import process
from bench.plan.settings import SETTINGS, Options
from bench.processes import network
from bench.processes.channel import SILENCE_S, Channel
from bench.processes.fork_server import server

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
    server.prepare_environment()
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


def keep(here: World, flags: Mapping[str, str]) -> int:
    """The whole life of a rank other than 0. Returns its exit code.

    One rank speaks for each node. The others exit 0, or torchrun would end the speaker early.
    """
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    process.set_name(f"keeper{here.rank}")
    timeout_s = Options.timeout_s
    with contextlib.suppress(KeyError, BadInput):  # a bad value is for rank 0 to report
        timeout_s = SETTINGS["timeout_s"].read(flags["timeout_s"])
    master = network.LOOPBACK if here.on_one_node else os.environ["MASTER_ADDR"]
    try:
        store, key = _meeting_place(timeout_s + SILENCE_S)
        port, token = json.loads(store.get(key))
        del store
        sock = socket.create_connection((socket.gethostbyname(master), port), SILENCE_S)
    except (OSError, RuntimeError):
        last_word = None
    else:
        with sock:
            last_word = server.Keeper(Channel(sock), True).serve(rank=here.rank, token=token)
    if last_word is None and (here.rank == 1 or here.local_rank == 0):
        print(
            f"error: lost the coordinator's rank 0 on {master}: it died, was stopped or is cut "
            "off. `report` on its run folder gives the finished points.",
            file=sys.stderr,
        )
        return 1
    if last_word and last_word["exit_code"] and here.local_rank == 0:
        print(f"error: {last_word['message']}", file=sys.stderr)
        return int(last_word["exit_code"])
    return 0
