"""The learner: a step for each batch of states that the observers have played."""

import threading
from concurrent.futures import Future
from typing import ClassVar

from msgspec import structs

from bench.engine.activity import Activity, SetUp
from bench.engine.staging import WeightFacts
from bench.host.clock import Clock
from bench.learner.hub import Hub
from bench.learner.trainer import Trainer
from bench.plan import limits
from bench.roles.job import Collected, Job
from bench.roles.member import Member
from bench.store import tables
from bench.wire.handshake import Address


class Learner(Member):
    INSTANT: ClassVar[set[str]] = {*Member.INSTANT, "finished"}

    def __init__(self, clock: Clock, set_up: SetUp, host: str) -> None:
        super().__init__(clock, set_up)
        self._host, self._steps, self._is_training = host, tables.Log(tables.STEPS), False
        self._finished: Future[None] = Future()
        self._stopped = threading.Event()
        self._trainer: Trainer | None = None

    def configure(self, job: Job, served: WeightFacts) -> Address:
        """Load the model, unless steps only wait. Returns where observers and agents join."""
        point = self._point = job.point
        if point.train_batch and point.trains_for_real:
            self._set_up.begin("making its first training step")
            self._trainer = Trainer(job.engine(0), point.learner_device, served, point.train_batch)
        self._device = str(self._trainer.device) if self._trainer else ""
        self._monitor.prepare(point.world_size, self._device)
        self._hub = Hub(point, self._host)
        return self._hub.address

    def finished(self) -> Future[None]:
        """Done when it has made enough steps for a window."""
        return self._finished

    def run(self) -> None:
        clock, trainer, point = self._clock, self._trainer, self._point
        while states := self._hub.next_batch():
            start_ns, self._is_training = clock(), True
            if trainer:
                trainer.step(states)
            elif self._stopped.wait(states * (point.train_ms or 0) / 1e3):
                break
            trained_ns, weights = clock(), trainer.weights() if trainer else None
            self._is_training = False
            self._hub.publish(weights, states)
            self._steps.add(start_ns, trained_ns, clock(), states)
            if len(self._steps) == point.steps_to_settle + limits.FEWEST_STEPS:
                self._finished.set_result(None)
        if not self._finished.done():  # so that the coordinator has no call left open
            self._finished.set_result(None)

    def stop(self) -> None:
        self._stopped.set()
        self._hub.stop()

    def collect(self) -> Collected:
        collected = super().collect()
        header = structs.replace(collected.header, device=self._device)
        return structs.replace(collected, header=header)

    def _load_activity(self) -> Activity | None:
        """While it waits, the observers and agents watch their own progress."""
        return Activity("making a training step", len(self._steps)) if self._is_training else None

    def _own_tables(self) -> tables.Tables:
        return {"steps": self._steps.table(), "rollouts": self._hub.queue.rollouts.table()}
