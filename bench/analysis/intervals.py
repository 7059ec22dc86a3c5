"""Sets of time intervals, and how much of other intervals they cover."""

from functools import cached_property

import numpy as np


class Intervals:
    """The union of the given intervals. Empty and unknown ones are left out."""

    def __init__(self, starts: np.ndarray, ends: np.ndarray) -> None:
        keep = ends > starts
        order = np.argsort(starts[keep], kind="stable")
        starts, ends = starts[keep][order], np.maximum.accumulate(ends[keep][order])
        opens = np.ones(len(starts), bool)
        opens[1:] = starts[1:] > ends[:-1]
        self.starts, self.ends = starts[opens], ends[np.roll(opens, -1)]
        self.total = float((self.ends - self.starts).sum())

    @cached_property
    def _running_total(self) -> tuple[np.ndarray, np.ndarray]:
        """Each start and end, and how much of the set lies before it."""
        lengths = self.ends - self.starts
        after = np.cumsum(lengths)
        edges, so_far = (self.starts, self.ends), (after - lengths, after)
        return np.column_stack(edges).ravel(), np.column_stack(so_far).ravel()

    @staticmethod
    def union(parts: "list[Intervals]") -> "Intervals":
        starts, ends = [part.starts for part in parts], [part.ends for part in parts]
        return Intervals(np.concatenate([[], *starts]), np.concatenate([[], *ends]))

    def joined(self, starts: np.ndarray, ends: np.ndarray) -> "Intervals":
        return Intervals(np.append(self.starts, starts), np.append(self.ends, ends))

    def within(self, start: float, end: float) -> "Intervals":
        return Intervals(np.maximum(self.starts, start), np.minimum(self.ends, end))

    def covered(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The time that the set covers of each interval; 0 for an empty or unknown one."""
        if not self.total:
            return np.zeros(len(starts))
        before = np.interp(starts, *self._running_total)
        return np.fmax(np.interp(ends, *self._running_total) - before, 0)

    def shared_with(self, other: "Intervals") -> float:
        return float(self.covered(other.starts, other.ends).sum())

    def meets(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self.covered(starts, ends) > 0

    def without(self, other: "Intervals") -> "Intervals":
        if not self.total:
            return self
        # The gaps of (our gaps and the other's intervals) are what remains.
        gaps = np.append(-np.inf, self.ends), np.append(self.starts, np.inf)
        with np.errstate(invalid="ignore"):
            rest = other.joined(*gaps)
        return Intervals(rest.ends[:-1], rest.starts[1:])

    def intersection(self, other: "Intervals") -> "Intervals":
        return self.without(self.without(other))
