"""From saved clock probes to a mapping of one process's clock onto the reference clock."""

from dataclasses import dataclass

import numpy as np

from bench.host.clock import WORST_DRIFT


@dataclass(frozen=True)
class ClockFit:
    """How far a clock is ahead of the reference, at the tightest probe of each round."""

    at_ns: tuple[int, ...] = (0,)
    offsets_ns: tuple[int, ...] = (0,)
    bound_ns: int = 0
    round_trip_ns: int = 0
    shared: bool = True

    @property
    def drift(self) -> float:
        """Seconds gained a second."""
        span = self.at_ns[-1] - self.at_ns[0]
        return (self.offsets_ns[-1] - self.offsets_ns[0]) / span if span else 0.0

    def correct(self, stamps: np.ndarray, origin_ns: int) -> np.ndarray:
        """Reference time since `origin_ns`, in whole nanoseconds held as floats."""
        start, first = self.at_ns[0], self.offsets_ns[0]
        # Subtract as integers first: a clock's reading may be too large for a float to hold.
        corrected = (stamps - (first + origin_ns)).astype(np.float64)
        if len(self.at_ns) > 1:
            at = [t - start for t in self.at_ns]
            gained = [offset - first for offset in self.offsets_ns]
            corrected -= np.rint(np.interp(stamps - start, at, gained))
        return corrected

    def bound_over(self, first_ns: int, last_ns: int) -> int:
        """The bound for stamps in that range, which widens outside the probed stretch."""
        outside = max(self.at_ns[0] - first_ns, last_ns - self.at_ns[-1], 0)
        return 0 if self.shared else self.bound_ns + int(outside * WORST_DRIFT)


def fit_clock(probes: np.ndarray, same_host: bool) -> ClockFit:
    """Fit a clock to its probes. Half of a probe's round trip bounds its error."""
    trips = probes["received"] - probes["sent"]
    order = np.lexsort((trips, probes["round"]))
    best = order[np.unique(probes["round"][order], return_index=True)[1]]
    at = probes["sent"][best] + trips[best] // 2
    offsets, bounds = at - probes["reference"][best], trips[best] // 2 + 2
    tightest = int(trips.min())
    if same_host and (np.abs(offsets) <= bounds).all():
        return ClockFit(round_trip_ns=tightest)
    return ClockFit(tuple(at.tolist()), tuple(offsets.tolist()), int(bounds.max()), tightest, False)
