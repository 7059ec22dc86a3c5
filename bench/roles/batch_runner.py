"""Gather a closed batch, run it, reply and record: for an agent, and for `local` alike."""

from collections.abc import Callable
from typing import Any

import torch

from bench.devices.choose import open_device
from bench.devices.profiler import Profiler
from bench.roles.control import Job
from bench.timeline import tables
from bench.timeline.clock import Clock
from bench.transports.ends import Request
from bench.workload.layout import Buffer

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
        device, state_bytes, reply_bytes = self.device, self._state_bytes, self._reply_bytes
        inputs, at = device.inputs, 0
        slots, ends = [], []
        for slot, states, _ in requests:
            end = at + len(states)
            inputs[at:end] = states
            slots.append(slot)
            ends.append(end // state_bytes * reply_bytes)
            at = end
        count = at // state_bytes
        outputs, forward_start, forward_end = device.run(count)
        ready = self._clock()
        stamps = send(slots, [outputs[start:end] for start, end in zip([0, *ends], ends)])

        # Recorded last, while the observers are already at work.
        write, pack = self._served.write, self._served.pack
        for (slot, states, read), replied in zip(requests, stamps):
            write(pack(slot, read, len(states) // state_bytes, replied))
        self._batches.add(
            *(closed, forward_start, forward_end, ready, self._clock()),
            *(waited, len(requests), count, device.padded(count), reason),
        )

    def record(self) -> tables.Record:
        device = self.device
        meta: dict[str, Any] = {
            "device": device.name,
            "device_description": device.description,
            "state": device.signature.state.describe(),
            "reply": device.signature.reply.describe(),
        }
        found = {"served": self._served.table(), "batches": self._batches.table()}
        if self._profiler:
            found["profile"], meta["profile_names"] = self._profiler.finish()
        return tables.Record(meta, found)
