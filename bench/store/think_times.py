"""How real workers thought and what they sent: what `--think_from` draws from."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkTimes:
    """Parallel lists, with an entry for each kind of request: a size and a typical think time."""

    think_us: list[float]  # the mean of that kind
    states: list[int]
    counts: list[int]  # how many such requests there were

    def __post_init__(self) -> None:
        if not self.counts or {len(self.think_us), len(self.states)} != {len(self.counts)}:
            raise ValueError("think times need one size and one count each")
        if min(self.think_us) < 0 or min(self.states) < 1 or min(self.counts) < 1:
            raise ValueError("think times need sizes and counts of 1 or more")
