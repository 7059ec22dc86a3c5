"""The stamps of every batch and its requests."""

from array import array
from collections.abc import Callable

import numpy as np

from bench.store import tables
from bench.store.tables import Tables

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
