"""All that a keeper needs to start one member of a group."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Seat:
    name: str
    rank: int
    members: list[str]  # in the order of their RPC ranks, which skip the empty ranks of `local`
    address: str
    timeout_s: float
    uses_gpu: bool
    shm_wire: bool = False
    clock_skew_s: float = 0
    store: list[Any] | None = None  # the coordinator's host and port, for the others
    task: dict[str, Any] | None = None  # for the member that leads
