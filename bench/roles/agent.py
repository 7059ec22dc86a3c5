"""The agent: it turns a point into a server, a batcher and a device, and serves with them."""

from typing import ClassVar

import torch

from bench.engine.activity import RUNNING_THE_MODEL, Activity, SetUp
from bench.engine.batcher import Batcher
from bench.engine.loop import LoopControl, serve
from bench.engine.model_runner import ModelRunner
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.roles.job import Endpoint, Job
from bench.roles.member import Member
from bench.wire.choose import open_server
from bench.wire.slots import SlotTable


def batcher_of(spec: EngineSpec, table: SlotTable, joined: int | None = None) -> Batcher:
    return Batcher(
        table,
        max_states=spec.batch_limit,
        max_wait_ns=round(spec.server.max_wait_ms * 1e6),
        batch=spec.server.batch,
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
        spec = job.engine(index)
        self._model = ModelRunner(spec, self._clock, self._set_up, job.profile, job.finds_steps)
        self._monitor.prepare(job.point.world_size, self._model.device.name)
        slots = self._model.slots
        self._server = open_server(job.transport, self._address, slots, self._clock)
        self._batcher = batcher_of(spec, self._server.table)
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
