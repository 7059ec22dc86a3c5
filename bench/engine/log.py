"""The stamps of every batch and its requests, and the figures of the last few seconds."""

from array import array
from collections import deque
from collections.abc import Callable

import numpy as np

from bench.store import tables
from bench.store.tables import Tables

_WINDOW_NS, _STEP_NS = 5_000_000_000, 100_000_000
_ROW_BYTES = 3 * 8  # of a `SlotTable`


class BatchLog:
    def __init__(self) -> None:
        self.batches = tables.Log(tables.BATCHES)
        self._requests, self._replied = bytearray(), array("q")
        self.add_requests = self._requests.extend  # takes the bytes of rows of a `SlotTable`
        self.add_replied = self._replied.fromlist  # takes when each of those was answered

    def tables(self, padded: Callable[[int], int]) -> Tables:
        batches = self.batches.table().copy()
        sizes, which = np.unique(batches["states"], return_inverse=True)
        batches["padded"] = np.array([padded(size) for size in sizes.tolist()], int)[which]
        return {"served": _served(self._requests, self._replied), "batches": batches}

    def take(self) -> Tables:
        """Remove the batches that have been answered, and return them, without their padding.

        The loop may go on meanwhile, in another thread: it writes a batch's own row last.
        """
        batches = self.batches.take()
        count = int(batches["requests"].sum())
        served = _served(self._requests[: count * _ROW_BYTES], self._replied[:count])
        del self._requests[: count * _ROW_BYTES], self._replied[:count]
        return {"served": served, "batches": batches}


def _served(requests: bytearray, replied: "array[int]") -> np.ndarray:
    rows = np.frombuffer(requests, np.int64).reshape(-1, 3)
    served = np.column_stack([rows, np.frombuffer(replied, np.int64)])
    return served.view(tables.dtype_of(tables.SERVED))[:, 0]


class Recent:
    """What `stats` says. No clock and no I/O."""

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
        while len(earlier) > 1 and earlier[1][0] <= now_ns - _WINDOW_NS:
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
