"""The stamps of every batch, and of the requests in it."""

from array import array

import numpy as np

from bench.serving.devices.protocol import Device
from bench.store import tables


class BatchLog:
    def __init__(self) -> None:
        self.served, self.batches = tables.Log(tables.SERVED), tables.Log(tables.BATCHES)

    def add(self, served: list[int], *batch: int) -> None:
        """`served` is the rows of SERVED, one after another, and `batch` a row of BATCHES."""
        self.served.write(array("q", served))
        self.batches.write(self.batches.pack(*batch))

    def tables(self, device: Device) -> tables.Tables:
        batches = self.batches.table().copy()
        sizes, which = np.unique(batches["states"], return_inverse=True)
        batches["padded"] = np.array([device.padded(size) for size in sizes.tolist()])[which]
        return {"served": self.served.table(), "batches": batches}
