"""An observer: sends the load, as a closed or open loop, a fleet, robots or a user's worker."""

import inspect
import math
import random
import time
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, ClassVar

import numpy as np
import torch
from msgspec import structs

from bench.client.codec import Codec
from bench.client.infer import Infer
from bench.engine.activity import RUNNING_THE_MODEL, Activity, SetUp
from bench.engine.model_runner import ModelRunner
from bench.errors import BadInput
from bench.host import extras
from bench.host.clock import Clock
from bench.learner.queue import rollout_of
from bench.learner.updates import Updates
from bench.plan import user_code
from bench.plan.settings import Point
from bench.plan.target import Target
from bench.roles.job import Endpoint, Job
from bench.roles.member import Member
from bench.store.headers import ProcessHeader, ThinkTimes
from bench.store.tables import Tables
from bench.target.contract import Contract
from bench.wire.handshake import Address
from bench.wire.learner_link import LearnerLink
from bench.wire.transport import ClientEnd, open_client
from bench.workload.allowance import Allowance
from bench.workload.arrivals import Schedule
from bench.workload.fleet import Fleet
from bench.workload.games import after_thinking, open_games
from bench.workload.local_client import LocalClient
from bench.workload.player import Player
from bench.workload.request_log import RequestLog
from bench.workload.robots import Robots
from bench.workload.thinking import Thinking, think
from bench.workload.worker_exchange import WorkerExchange
from bench.workload.worker_threads import until_stopped

if TYPE_CHECKING:  # it needs the extra `web`
    from bench.target.client import TargetClient


class Observer(Member):
    INSTANT: ClassVar[set[str]] = {
        *Member.INSTANT,
        *("started", "warm_up_from", "measure_from", "finished", "warm_up_cut", "window_cut"),
    }

    def __init__(self, clock: Clock, set_up: SetUp) -> None:
        super().__init__(clock, set_up)
        self._started: Future[None] = Future()
        self._finished: Future[None] = Future()
        self._warm_up_cut: Future[None] = Future()
        self._window_cut: Future[None] = Future()
        self._signals = (self._finished, self._warm_up_cut, self._window_cut)
        self._stopping = False
        self._load: Player | Fleet | Robots | WorkerExchange | None = None
        self._allowance: Allowance | None = None
        self._target: TargetClient | None = None

    def inspect_target(self, job: Job) -> Contract:
        """One observer does this for all."""
        extras.require("web", "--target")
        from bench.target.inspection import inspect

        target = Target.of(str(job.point.target))
        return inspect(target, job.engine(0), job.timeout_s, self._set_up)

    def configure(
        self, job: Job, index: int, agent: Endpoint | None, contract: Contract | None = None
    ) -> None:
        point = user_code.anchored(job.point)
        self._job, self._index, self._rank = job, index, 1 + point.agents + index
        callbacks = (partial(signal.set_result, None) for signal in self._signals)
        self._log = RequestLog(point, job.profile, *callbacks)
        self._client: ClientEnd
        if agent:
            self._signature = agent.signature
            number = index // point.agents  # among the observers of its agent
            self._client = open_client(job.transport, agent.address, number, agent.slots)
        elif contract:
            extras.require("web", "--target")
            from bench.target.client import TargetClient

            target, most = Target.of(str(point.target)), point.states_per_request
            self._signature = contract.signature
            self._client = self._target = TargetClient(
                target, contract, most, job.timeout_s, self._clock, self._log.give_up
            )
        else:
            spec, profiles = job.engine(index), job.profile and index == 0
            model = ModelRunner(spec, self._clock, self._set_up, profiles, job.finds_steps)
            self._model, self._signature = model, model.device.signature
            self._client = LocalClient(spec, model.slots, model.copies, model.log, self._clock)
            if point.train_batch:
                with torch.inference_mode():
                    self._updates = Updates(model, self._clock, point.trains_for_real)
        self._monitor.prepare(point.world_size, self._model.device.name if self._model else "")
        self._rng = np.random.default_rng([point.seed, self._rank])
        # Forked processes start with the same global generators, which users' code may draw on.
        seed = int(self._rng.integers(2**31))
        for set_seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            set_seed(seed)
        if point.worker:
            self._play = user_code.resolve(point.worker)
            try:
                inspect.signature(self._play).bind(None, rank=0, seed=0)
            except TypeError as error:
                raise BadInput(
                    f"{point.worker} must take (infer, *, rank, seed): {error}"
                ) from None
        else:
            self._open_games(point, job.think_times)

    def _open_games(self, point: Point, recorded: ThinkTimes | None) -> None:
        games = open_games(point, self._signature, self._rng)
        thinking, state_bytes = Thinking(point, recorded, self._rng), self._signature.state.nbytes
        if point.control_hz:
            self._load = Robots(self._client, self._log, self._clock, games)
            return
        if point.is_emulated:
            self._load = Fleet(self._client, self._log, self._clock, games, thinking, state_bytes)
            return
        if point.thinks:
            games = after_thinking(games, thinking, point.think, state_bytes)
        self._load = Player(self._client, self._log, self._clock, games, point.in_flight)

    def join_learner(self, address: Address, index: int) -> None:
        link, point = LearnerLink(address, index), self._job.point

        def on_version() -> None:
            if self._updates and isinstance(self._client, LocalClient):
                self._client.update_before_next_batch(partial(self._updates.load_now, link))

        self._allowance = Allowance(link, rollout_of(point), point.takes_turns, on_version)

    def started(self) -> Future[None]:
        """Done when the worker has sent its first request."""
        return self._started

    def warm_up_from(self, start_ns: int) -> None:
        self._log.begin(start_ns + self._ahead_ns)

    def measure_from(self, start_ns: int) -> None:
        self._log.measure_from(start_ns + self._ahead_ns)

    def finished(self) -> Future[None]:
        return self._finished

    def warm_up_cut(self) -> Future[None]:
        """Done when the warm-up has used its part of the log's room."""
        return self._warm_up_cut

    def window_cut(self) -> Future[None]:
        """Done when the log has no room left."""
        return self._window_cut

    def stop(self) -> None:
        self._stopping = True
        if isinstance(self._load, Player | Robots | WorkerExchange):
            self._load.should_stop = True

    def run(self, start_ns: int) -> None:
        """Send from `start_ns` on the coordinator's clock until told to stop."""
        point, log, start_ns = self._job.point, self._log, start_ns + self._ahead_ns
        time.sleep(max(start_ns - self._clock(), 0) / 1e9)
        if point.worker:
            self._run_worker(log)
        else:
            self._play_games(start_ns)
        if self._target:
            self._target.close()
        for signal in self._signals:  # so that the coordinator has no call left open
            if not signal.done():
                signal.set_result(None)

    @torch.inference_mode()
    def _play_games(self, start_ns: int) -> None:
        point, load = self._job.point, self._load
        if isinstance(load, Fleet):
            load.play(point.in_flight, bool(point.env), lambda: self._stopping, self._allowance)
            return
        if isinstance(load, Robots):
            load.play(point, self._rng)
            return
        assert isinstance(load, Player)
        if point.rate:
            per_s, phase = point.rate / point.observers, self._index / point.observers
            load.open_loop(Schedule(point.arrivals, per_s, start_ns, phase, self._rng))
        elif self._allowance:
            state_bytes = self._signature.state.nbytes
            load.loop_for_learner(self._allowance, state_bytes, point.thinks or bool(point.env))
        else:
            load.closed_loop(repeats_states=not (point.thinks or point.env))
        self._never_sent = load.never_sent

    def _run_worker(self, log: RequestLog) -> None:
        point, on_first = self._job.point, partial(self._started.set_result, None)
        codec = Codec(self._signature, point.states_per_request)
        exchange = WorkerExchange(codec, self._client, log, self._clock, on_first, self._allowance)
        self._load, exchange.should_stop = exchange, self._stopping
        exchange.wait_for_learner()

        def think_about(states: int) -> None:
            think(point.think, point.think_ms * states * 1e6)

        infer = Infer(exchange, think_about if point.think_ms else None)
        with until_stopped(lambda: self._stopping and not exchange.is_polling):
            while not self._stopping:
                self._play(infer, rank=self._rank, seed=int(self._rng.integers(2**31)))
        if not self._stopping:
            raise BadInput("the worker raised bench.Stop before the run was over; return instead")
        infer.wait_until_idle()  # a thread that the worker did not join may still await a reply

    def _load_activity(self) -> Activity:
        log, point = self._log, self._job.point
        step = len(log) + (self._load.idle_turns if self._load else 0)
        if not (self._load and self._load.is_polling):
            doing = "running its worker, which did not call infer"
            return Activity(doing if point.worker else "making its next state", step)
        if point.target:  # a request's own timeout comes first
            return Activity("waiting for its target's reply", step, others_steps=2)
        if point.served:
            # All other requests may be ahead of its own, and a batch may be under way.
            ahead = math.ceil(point.supply() / point.batch_limit()) + 1
            return Activity("waiting for its agent's reply", step, others_steps=ahead)
        return Activity(RUNNING_THE_MODEL, step)

    def _with_own_facts(self, header: ProcessHeader) -> ProcessHeader:
        if not (target := self._target):
            return header
        return structs.replace(header, first_failure=target.first_failure, gave_up=target.gave_up)

    def _own_tables(self) -> Tables:
        found = self._log.tables() | (self._target.tables() if self._target else {})
        if isinstance(self._load, Fleet | Robots | WorkerExchange):
            found |= self._load.tables()
        if self._allowance:
            found["blocked"] = self._allowance.blocked.table()
        return found
