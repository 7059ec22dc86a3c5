"""What `stats` says of the last few seconds. No clock and no I/O."""

from collections import deque

import numpy as np

WINDOW_NS = 5_000_000_000
_STEP_NS = 100_000_000


class Recent:
    def __init__(self) -> None:
        self._totals = np.zeros(3, np.int64)  # of batches, their states, and the model's time
        self._earlier: deque[tuple[int, np.ndarray]] = deque()  # the totals at some moments

    def add(self, batches: np.ndarray, now_ns: int) -> None:
        """Takes the batches that have ended since the last call."""
        earlier = self._earlier
        if not earlier and len(batches):  # the time before the first batch does not count
            earlier.append((int(batches["closed"][0]), self._totals))
        forward_ns = (batches["forward_end"] - batches["forward_start"]).sum()
        self._totals = self._totals + np.array([len(batches), batches["states"].sum(), forward_ns])
        if earlier and now_ns - earlier[-1][0] >= _STEP_NS:
            earlier.append((now_ns, self._totals))
        while len(earlier) > 1 and earlier[1][0] <= now_ns - WINDOW_NS:
            earlier.popleft()

    def figures(self, now_ns: int) -> dict[str, float]:
        since_ns, totals = self._earlier[0] if self._earlier else (now_ns, self._totals)
        batches, states, forward_ns = (self._totals - totals).tolist()
        window_ns = max(now_ns - since_ns, 1)
        return {
            "states_per_s": states * 1e9 / window_ns,
            "mean_batch": states / max(batches, 1),
            # A batch that began before the window counts whole.
            "device_share": min(forward_ns / window_ns, 1.0),
        }
