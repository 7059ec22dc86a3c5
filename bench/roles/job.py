"""What the coordinator needs in order to direct a group, and what it hands to each member."""

from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

from bench.plan.curve import Curve
from bench.plan.settings import Point


class Control(Protocol):
    def call(self, name: str, method: str, *args: Any) -> Future[Any]:
        """Call a method of the named member."""


@dataclass(frozen=True)
class Job:
    """One measurement of one point."""

    point: Point
    transport: str  # `rpc` resolved to its wire
    model_args: dict[str, Any] | None
    curves: dict[str, Curve]
    profile: bool
