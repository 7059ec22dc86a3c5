"""Sets of time intervals, and how much of other intervals they cover."""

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
        lengths = self.ends - self.starts
        self.total = float(lengths.sum())
        after = np.cumsum(lengths)
        self._edges = np.column_stack([self.starts, self.ends]).ravel()
        self._so_far = np.column_stack([after - lengths, after]).ravel()

    def joined(self, starts: np.ndarray, ends: np.ndarray) -> "Intervals":
        return Intervals(np.append(self.starts, starts), np.append(self.ends, ends))

    def within(self, start: float, end: float) -> "Intervals":
        return Intervals(np.maximum(self.starts, start), np.minimum(self.ends, end))

    def covered(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The time that the set covers of each interval; 0 for an empty or unknown one."""
        if not self.total:
            return np.zeros(len(starts))
        before = np.interp(starts, self._edges, self._so_far)
        return np.fmax(np.interp(ends, self._edges, self._so_far) - before, 0)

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
