"""What a process is doing, as its watchdog sees it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

RUNNING_THE_MODEL = "running the model"


@dataclass(frozen=True)
class Activity:
    """A process's current step. If it stays the same for too long, the process counts as hung."""

    doing: str
    step: int = 0
    # How many steps other processes may take before ours. The watchdog scales its timeout by this.
    others_steps: int = 0
    limit_s: float = 0  # how long a step may take, if that is more than --timeout_s


class SetUp:
    """Reports the steps of loading a model to the watchdog and the user.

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
