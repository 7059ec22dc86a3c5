"""The agent: one serving loop for every transport and device."""

from typing import Any, ClassVar

import torch

from bench.host.clock import Clock
from bench.roles.batch_runner import BatchRunner
from bench.roles.job import Job
from bench.roles.member import Activity, Member
from bench.serving.batcher import Batcher
from bench.serving.layout import Signature
from bench.serving.transports.choose import open_server
from bench.serving.transports.protocol import Slots


class Agent(Member):
    INSTANT: ClassVar[set[str]] = {*Member.INSTANT, "drain"}

    def __init__(self, clock: Clock, address: str) -> None:
        super().__init__(clock)
        self._address = address
        self._turns = 0

    def configure(self, job: Job, index: int) -> tuple[Any, Slots, Signature]:
        """Load the model and listen. Returns what this agent's observers need to connect."""
        point = job.point
        self._runner = BatchRunner(job, index, self._clock, job.profile)
        self._monitor.prepare(point.world_size, self._runner.device.name)
        signature = self._runner.device.signature
        slots = Slots(
            len(point.observers_of(index)),
            point.in_flight,
            signature.state.nbytes,
            signature.reply.nbytes,
            point.states_per_request,
        )
        self._batcher = Batcher(
            slots=slots.observers * slots.games,
            max_states=point.batch_limit(index),
            smallest=1 if point.worker else slots.most_states,
            largest=slots.most_states,
            state_bytes=slots.state_bytes,
            max_wait_ns=round(point.max_wait_ms * 1e6),
            batch=point.batch,
        )
        self._server = open_server(job.transport, self._address, slots, self._clock)
        return self._server.address, slots, signature

    @torch.inference_mode()
    def serve(self) -> None:
        assert self._runner is not None
        server, batcher, run, clock = self._server, self._batcher, self._runner.run, self._clock
        timeout_ns, enough = 0, 1
        while not self._stopping:
            self._turns += 1
            batcher.add(server.poll(timeout_ns, enough))
            now_ns = clock()
            if closed := batcher.close(now_ns):
                waited_ns, server.waited_ns = server.waited_ns, 0
                run(*closed, now_ns, waited_ns, server.reply)
                now_ns = clock()
            timeout_ns, enough = batcher.wait(now_ns)

    def drain(self) -> None:
        """The load is ending, so a batch may never fill: wait no more."""
        self._batcher.max_wait_ns = 0

    def _load_activity(self) -> Activity:
        return Activity("running the model", self._turns)
