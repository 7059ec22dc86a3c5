"""What a process is doing, as its watchdog sees it."""

from dataclasses import dataclass

RUNNING_THE_MODEL = "running the model"


@dataclass(frozen=True)
class Activity:
    """What a process is doing. While this stays the same, it makes no progress."""

    doing: str
    step: int = 0
    for_others: bool = False  # it waits, so the cause of a hang lies elsewhere
