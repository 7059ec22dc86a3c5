"""What a process is doing, as its watchdog sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

RUNNING_THE_MODEL = "running the model"


@dataclass(frozen=True)
class Activity:
    """What a process is doing. While this stays the same, it makes no progress."""

    doing: str
    step: int = 0
    # If it waits, the most steps of others that may come first. A hang's cause then lies there.
    others_steps: int = 0
    limit_s: float = 0  # how long a step may take, if that is more than --timeout_s


class SetUp:
    """Loading a model takes several steps, which the watchdog and the user should hear of.

    `scratch` is a folder that lasts as long as the command, and that all of a host's members share.
    `announce` prints a line for the user.
    """

    def __init__(self, scratch: Path, announce: Callable[[str], object] = print) -> None:
        self.announce, self.scratch = announce, scratch
        self.activity = Activity("setting up")

    def begin(self, doing: str, limit_s: float = 0) -> None:
        self.activity = Activity(doing, limit_s=limit_s)

    def advance(self) -> None:
        self.activity = replace(self.activity, step=self.activity.step + 1)
