"""The agent: it turns a point into a server, a batcher and a device, and serves with them."""

from typing import ClassVar

import torch

from bench.engine.batcher import Batcher
from bench.engine.loop import LoopControl, serve
from bench.host.clock import Clock
from bench.plan.settings import Point
from bench.roles.activity import RUNNING_THE_MODEL, Activity, SetUp
from bench.roles.job import Endpoint, Job
from bench.roles.member import Member
from bench.roles.model_runner import ModelRunner
from bench.wire.choose import open_server
from bench.wire.slots import SlotTable


def batcher_of(point: Point, index: int, table: SlotTable, joined: int | None = None) -> Batcher:
    return Batcher(
        table,
        max_states=point.batch_limit(index),
        max_wait_ns=round(point.max_wait_ms * 1e6),
        batch=point.batch,
        joined=joined,
    )


class Agent(Member):
    INSTANT: ClassVar[set[str]] = {*Member.INSTANT, "drain"}

    def __init__(self, clock: Clock, set_up: SetUp, address: str) -> None:
        super().__init__(clock, set_up)
        self._address = address
        self._control = LoopControl()

    def configure(self, job: Job, index: int) -> Endpoint:
        """Load the model, and listen for this agent's observers."""
        point = job.point
        self._model = ModelRunner(job, index, self._clock, job.profile, self._set_up)
        self._monitor.prepare(point.world_size, self._model.device.name)
        slots = self._model.slots
        self._server = open_server(job.transport, self._address, slots, self._clock)
        self._batcher = batcher_of(point, index, self._server.table)
        return Endpoint(self._server.address, slots, self._model.device.signature)

    @torch.inference_mode()
    def serve(self) -> None:
        assert self._model is not None
        device, log = self._model.device, self._model.log
        serve(self._server, self._batcher, device, log, self._clock, self._control)
        device.on_ready = lambda: None
        device.in_model_thread(self._server.close)  # there, no call to wake it can be under way

    def drain(self) -> None:
        """The load is ending, so a batch may never fill: wait no more."""
        self._batcher.max_wait_ns = 0

    def stop(self) -> None:
        self._control.should_stop = True

    def _load_activity(self) -> Activity:
        return Activity(RUNNING_THE_MODEL, self._control.progress)
