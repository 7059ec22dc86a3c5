"""A benchmark's agent: an engine whose clients are known in advance."""

from typing import ClassVar

import torch

from bench.engine.activity import Activity, SetUp
from bench.engine.engine import Engine
from bench.engine.model_runner import ModelRunner
from bench.host.clock import Clock
from bench.host.process import freeze_objects
from bench.learner.updates import Updates
from bench.roles.job import Endpoint, Job
from bench.roles.member import Member
from bench.wire.handshake import Address
from bench.wire.learner_link import LearnerLink
from bench.wire.transport import open_server


class Agent(Member):
    INSTANT: ClassVar[set[str]] = {*Member.INSTANT, "drain"}

    def __init__(self, clock: Clock, set_up: SetUp, host: str) -> None:
        super().__init__(clock, set_up)
        self._host = host

    def configure(self, job: Job, index: int) -> Endpoint:
        """Load the model, and listen for this agent's observers."""
        spec, clock = job.engine(index), self._clock
        self._model = model = ModelRunner(spec, clock, self._set_up, job.profile, job.finds_steps)
        self._monitor.prepare(job.point.world_size, model.device.name)
        if job.point.train_batch:
            with torch.inference_mode():
                self._updates = Updates(model, clock, job.point.trains_for_real)
        if not job.transport.startswith("rpc"):
            model.device.signature.check_plain_keys()
        transport = open_server(job.transport, self._host, model.slots, clock)
        self._engine = Engine(spec, transport.waiter, model.log, clock)
        self._engine.add_copies(transport, model.copies, spec.batch_limit)
        self._waiter = transport.waiter
        return Endpoint(transport.address, model.slots, model.device.signature)

    def join_learner(self, address: Address, index: int) -> None:
        assert self._updates
        self._updates.follow(LearnerLink(address, index), self._engine)

    @torch.inference_mode()
    def serve(self) -> None:
        freeze_objects()
        self._engine.serve()
        self._waiter.close()

    def drain(self) -> None:
        self._engine.drain()

    def stop(self) -> None:
        self._engine.stop()

    def _load_activity(self) -> Activity:
        return self._engine.activity()
