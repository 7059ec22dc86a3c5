"""The stamps of every batch, and of the requests in it."""

from array import array
from collections.abc import Callable

import numpy as np

from bench.store import tables


class BatchLog:
    def __init__(self) -> None:
        self.batches = tables.Log(tables.BATCHES)
        self._requests, self._replied = bytearray(), array("q")
        self.add_requests = self._requests.extend  # takes the bytes of rows of a `SlotTable`
        self.add_replied = self._replied.fromlist  # takes when each of those was answered

    def tables(self, padded: Callable[[int], int]) -> tables.Tables:
        batches = self.batches.table().copy()
        sizes, which = np.unique(batches["states"], return_inverse=True)
        batches["padded"] = np.array([padded(size) for size in sizes.tolist()], int)[which]
        requests = np.frombuffer(self._requests, np.int64).reshape(-1, 3)
        served = np.column_stack([requests, np.frombuffer(self._replied, np.int64)])
        return {"served": served.view(tables.dtype_of(tables.SERVED))[:, 0], "batches": batches}
