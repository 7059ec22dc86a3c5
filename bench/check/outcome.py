"""The list of checks, and what one of them reports."""

from typing import Literal

from msgspec import Struct

# Each check's module, which has a function of the same name. It takes the device, and returns a
# line on what it saw, or raises.
CHECKS = {
    "answers": "answers",
    "sampling": "answers",
    "updates": "answers",
    "inductor": "answers",
    "aot": "answers",
    "stamps": "timing",
    "recorder": "timing",
    "nvml": "timing",
    "profiler": "timing",
    "figures": "figures",
}


class Outcome(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["ok", "failed", "skipped"]
    text: str
    seconds: float = 0.0


class Failed(Exception):
    """What actorbench gave differs from what plain torch gives."""


class Skipped(Exception):
    """The check does not apply here, or something that it needs is missing."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)
