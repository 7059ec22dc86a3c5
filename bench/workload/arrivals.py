"""When each request of an open loop is due. The schedule never depends on replies."""

import numpy as np

_CHUNK = 1024


class Schedule:
    """One observer's share of the load. `phase`, from 0 to 1, staggers even arrivals."""

    def __init__(
        self, kind: str, per_s: float, start_ns: int, phase: float, rng: np.random.Generator
    ) -> None:
        self._gap_ns, self._start_ns, self._rng = 1e9 / per_s, start_ns, rng
        self._even = kind == "even"
        self._last = (phase - 1) * self._gap_ns if self._even else 0.0
        self._coming: list[int] = []  # latest first
        self.next_ns = 0
        self.advance()

    def advance(self) -> None:
        if not self._coming:
            self._coming = self._draw(_CHUNK)[::-1].tolist()
        self.next_ns = self._coming.pop()

    def count_due(self, now_ns: int) -> int:
        """How many requests are overdue. It uses the schedule up."""
        times, count = np.array([self.next_ns, *reversed(self._coming)]), 0
        while times[-1] <= now_ns:
            count += len(times)
            times = self._draw(_CHUNK * 64)
        return count + int(np.searchsorted(times, now_ns, "right"))

    def _draw(self, count: int) -> np.ndarray:
        gaps = np.ones(count) if self._even else self._rng.exponential(size=count)
        times = self._last + np.cumsum(gaps) * self._gap_ns
        self._last = times[-1]
        return np.minimum(times, 2.0**61).astype(np.int64) + self._start_ns
