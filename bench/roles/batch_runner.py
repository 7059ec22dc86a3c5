"""Gather a closed batch, run it, reply and record: for an agent, and for `local` alike."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.host.clock import Clock
from bench.roles.device_setup import open_device
from bench.roles.job import Job
from bench.serving.devices.profiler import Profiler
from bench.serving.layout import Buffer
from bench.serving.transports.protocol import Request
from bench.store import tables

SendReplies = Callable[[list[int], list[Buffer]], list[int]]


class BatchRunner:
    """Made and used by one thread, under `torch.inference_mode`."""

    def __init__(self, job: Job, index: int, clock: Clock, profile: bool) -> None:
        self.device = open_device(job.point, index, job.model_args, job.curves, clock)
        # Forked processes would otherwise all sample the same actions.
        torch.manual_seed(job.point.seed * 1000 + index)
        self._clock = clock
        self._state_bytes = self.device.signature.state.nbytes
        self._reply_bytes = self.device.signature.reply.nbytes
        self._served, self._batches = tables.Log(tables.SERVED), tables.Log(tables.BATCHES)
        self._profiler = Profiler(self.device.name.startswith("cuda"), clock) if profile else None

    def run(
        self, requests: list[Request], reason: int, closed: int, waited: int, send: SendReplies
    ) -> None:
        inputs, state_bytes, reply_bytes = self.device.inputs, self._state_bytes, self._reply_bytes
        outputs, count = self.device.outputs, 0
        rows: list[Buffer] = []
        served: list[int] = []  # the rows of SERVED, one after another
        for slot, states, read in requests:
            size = len(states) // state_bytes
            end = count + size
            inputs[count * state_bytes : end * state_bytes] = states
            rows.append(outputs[count * reply_bytes : end * reply_bytes])
            served += slot, read, size, 0
            count = end
        start_ns, end_ns = self.device.run(count)
        ready = self._clock()
        served[3::4] = send(served[::4], rows)
        # Every step from here on delays an observer that was woken on this core.
        self._served.write(array("q", served))
        self._batches.write(
            self._batches.pack(
                closed, start_ns, end_ns, ready, self._clock(), waited, len(rows), count, 0, reason
            )
        )

    def record(self) -> tables.Record:
        device = self.device
        meta: dict[str, Any] = {
            "device": device.name,
            "device_description": device.description,
            "state": device.signature.state.describe(),
            "reply": device.signature.reply.describe(),
        }
        batches = self._batches.table().copy()
        sizes, which = np.unique(batches["states"], return_inverse=True)
        batches["padded"] = np.array([device.padded(size) for size in sizes.tolist()])[which]
        found = {"served": self._served.table(), "batches": batches}
        if self._profiler:
            found["profile"], meta["profile_names"] = self._profiler.finish()
        return tables.Record(meta, found)
