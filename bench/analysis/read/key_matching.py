"""Match moments to the intervals of the same key that they lie in, such as receipts to requests."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.read.events import Columns
from bench.analysis.read.recordings import Recording


@dataclass(frozen=True, eq=False)
class Keyed(Columns):
    key: np.ndarray
    start: np.ndarray
    end: np.ndarray
    process: np.ndarray  # index into the recordings


class Matcher:
    def __init__(self, processes: list[Recording]) -> None:
        clocks: dict[object, int] = {}
        self._clock = np.array([clocks.setdefault(p.placement, len(clocks)) for p in processes])
        self._bound = np.array([each.bound_ns for each in processes], float)
        self._is_corrected = np.array([each.fit is not None for each in processes])
        self._is_whole = not any(each.dropped for each in processes)

    def match(self, outer: Keyed, inner: Keyed) -> np.ndarray:
        """For each outer interval, the inner row that starts in it, or -1. No row is used twice.

        A key's nth row is paired with its nth interval, if all of that key's pairs then fit.
        Otherwise some events are missing, and each row is paired with the interval that contains
        it. A row may miss its interval by the clocks' error at most.
        """
        matched = np.full(len(outer), -1)
        if not (len(outer) and len(inner)):
            return matched
        # One order for both: by key, then by time, and at equal times the interval first.
        keys = np.append(outer.key, inner.key)
        order = np.lexsort((np.append(outer.start, inner.start), keys))
        group = np.cumsum(np.append(False, np.diff(keys[order]) != 0))
        is_outer = order < len(outer)
        outers, inners = order[is_outer], order[~is_outer] - len(outer)
        outer_group, inner_group = group[is_outer], group[~is_outer]
        before = np.cumsum(is_outer)[~is_outer] - 1  # the index in `outers` of the last to start
        del keys, order, group, is_outer

        def distance(indexes: np.ndarray, trust_counts: bool = False) -> np.ndarray:
            """How far each inner row is from that outer one; infinite if that cannot be its own."""
            exists = (indexes >= 0) & (indexes < len(outers))
            indexes = indexes.clip(0, len(outers) - 1)
            rows, times = outers[indexes], inner.start[inners]
            apart = np.maximum(outer.start[rows] - times, times - outer.end[rows]).clip(0)
            slack = self._slack(outer.process[rows], inner.process[inners], trust_counts)
            fits = exists & (outer_group[indexes] == inner_group) & (apart <= slack)
            return np.where(fits, apart, np.inf)

        earlier, later = distance(before), distance(before + 1)
        indexes, apart = before + (later < earlier), np.minimum(earlier, later)
        if self._is_whole:
            nth, is_even = _nth_indexes(outer_group, inner_group)
            misfits = np.isinf(distance(nth, trust_counts=True))
            is_nth = is_even & ~np.isin(inner_group, inner_group[misfits])
            indexes[is_nth], apart[is_nth] = nth[is_nth], 0
        # Of several rows for one interval, the nearest wins, and then the first.
        best = np.argsort(apart, kind="stable")[: np.isfinite(apart).sum()]
        taken, firsts = np.unique(indexes[best], return_index=True)
        matched[outers[taken]] = inners[best[firsts]]
        return matched

    def _slack(self, one: np.ndarray, other: np.ndarray, trust_counts: bool) -> np.ndarray:
        """By how much two processes' clocks may disagree."""
        slack = self._bound[one] + self._bound[other]
        if trust_counts:  # an uncorrected clock may be off by any amount
            slack[~(self._is_corrected[one] & self._is_corrected[other])] = np.inf
        return np.where(self._clock[one] == self._clock[other], 0, slack)


def _nth_indexes(outer_group: np.ndarray, inner_group: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each inner row, the outer one of its rank, and whether its key has as many of each."""
    size = max(outer_group[-1], inner_group[-1]) + 1
    outer_counts, inner_counts = (
        np.bincount(g, minlength=size) for g in (outer_group, inner_group)
    )
    shift = (np.cumsum(outer_counts) - outer_counts) - (np.cumsum(inner_counts) - inner_counts)
    has_all = outer_counts == inner_counts
    return np.arange(len(inner_group)) + shift[inner_group], has_all[inner_group]
