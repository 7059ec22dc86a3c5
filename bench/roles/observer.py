"""An observer: sends the load, as a closed or open loop, a fleet or the user's own worker."""

import inspect
import math
import random
import time
from concurrent.futures import Future
from functools import partial
from typing import ClassVar

import numpy as np
import torch

from bench.client.codec import Codec
from bench.client.infer import Infer
from bench.engine.activity import RUNNING_THE_MODEL, Activity, SetUp
from bench.engine.model_runner import ModelRunner
from bench.errors import BadInput
from bench.host.clock import Clock
from bench.plan import user_code
from bench.plan.settings import Point
from bench.roles.job import Endpoint, Job
from bench.roles.member import Member
from bench.store.headers import ThinkTimes
from bench.store.tables import Tables
from bench.wire.layout import Buffer
from bench.wire.transport import ClientEnd, open_client
from bench.workload.arrivals import Schedule
from bench.workload.fleet import Fleet
from bench.workload.games import after_thinking, open_games
from bench.workload.local_client import LocalClient
from bench.workload.request_log import RequestLog
from bench.workload.thinking import Thinking, think
from bench.workload.worker_exchange import WorkerExchange
from bench.workload.worker_threads import until_stopped

_LONGEST_POLL_NS = 20_000_000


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
        self._is_polling = self._stopping = False
        self._idle_turns = 0
        self._fleet: Fleet | None = None
        self._worker: WorkerExchange | None = None

    def configure(self, job: Job, index: int, agent: Endpoint | None) -> None:
        point = user_code.anchored(job.point)
        self._job, self._index, self._rank = job, index, 1 + point.agents + index
        callbacks = (partial(signal.set_result, None) for signal in self._signals)
        self._log = RequestLog(point, job.profile, *callbacks)
        self._client: ClientEnd
        if agent:
            self._signature = agent.signature
            number = index // point.agents  # among the observers of its agent
            self._client = open_client(job.transport, agent.address, number, agent.slots)
        else:
            spec, profiles = job.engine(index), job.profile and index == 0
            model = ModelRunner(spec, self._clock, self._set_up, profiles, job.finds_steps)
            self._model, self._signature = model, model.device.signature
            self._client = LocalClient(spec, model.slots, model.copies, model.log, self._clock)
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
        games = self._next_states = open_games(point, self._signature, self._rng)
        thinking, state_bytes = Thinking(point, recorded, self._rng), self._signature.state.nbytes
        if point.is_emulated:
            self._fleet = Fleet(self._client, self._log, self._clock, games, thinking, state_bytes)
        elif point.thinks:
            self._next_states = after_thinking(games, thinking, point.think, state_bytes)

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
        if self._worker:
            self._worker.should_stop = True

    def run(self, start_ns: int) -> None:
        """Send from `start_ns` on the coordinator's clock until told to stop."""
        point, log, start_ns = self._job.point, self._log, start_ns + self._ahead_ns
        time.sleep(max(start_ns - self._clock(), 0) / 1e9)
        if point.worker:
            self._run_worker(log)
        else:
            self._play_games(log, start_ns)
        for signal in self._signals:  # so that the coordinator has no call left open
            if not signal.done():
                signal.set_result(None)

    @torch.inference_mode()
    def _play_games(self, log: RequestLog, start_ns: int) -> None:
        point = self._job.point
        if self._fleet:
            self._fleet.play(point.in_flight, bool(point.env), lambda: self._stopping)
        elif point.rate:
            per_s, phase = point.rate / point.observers, self._index / point.observers
            self._open_loop(log, Schedule(point.arrivals, per_s, start_ns, phase, self._rng))
        else:
            self._closed_loop(log)

    def _closed_loop(self, log: RequestLog) -> None:
        client, clock, next_states = self._client, self._clock, self._next_states
        playing = self._job.point.in_flight
        for game in range(playing):
            self._think_and_send(game, clock(), None)
        if not (self._job.point.thinks or self._job.point.env):
            self._resend_until_stopped([next_states(game, None) for game in range(playing)])
        while playing:
            self._is_polling = True
            games = client.poll(None)
            self._is_polling = False
            for game in games:
                # A reply counts as received only now, once the games before it had their turn.
                received = clock()
                log.received(game, received)
                if self._stopping:
                    playing -= 1
                else:
                    reply = None if log.starts_episode else client.reply(game)
                    self._think_and_send(game, received, reply)

    def _think_and_send(self, game: int, think_start: int, reply: Buffer | None) -> None:
        states = self._next_states(game, reply)
        sent = self._clock()
        self._client.send(game, states)
        self._client.flush()
        self._log.sent(game, think_start, sent, sent)

    def _resend_until_stopped(self, states: list[bytes]) -> None:
        """With no thinking to hold a request back, all that are ready can share one flush."""
        send, flush, poll = self._client.send, self._client.flush, self._client.poll
        clock, log_resent = self._clock, self._log.resent
        self._is_polling = True
        while not self._stopping:
            if games := poll(None):
                stamps = []
                for game in games:
                    stamps.append(clock())
                    send(game, states[game])
                flush()
                log_resent(games, stamps)
        self._log.end_bulk()

    def _open_loop(self, log: RequestLog, schedule: Schedule) -> None:
        client, clock, games = self._client, self._clock, self._job.point.in_flight
        free = list(reversed(range(games)))
        has_reply = [False] * games
        stopped_ns = None
        while stopped_ns is None or len(free) < games:
            now = clock()
            if self._stopping and stopped_ns is None:
                stopped_ns = now
            timeout_ns = _LONGEST_POLL_NS
            if free and stopped_ns is None:
                if schedule.next_ns <= now:
                    game = free.pop()
                    is_new = log.starts_episode or not has_reply[game]
                    reply = None if is_new else client.reply(game)
                    states = self._next_states(game, reply)
                    sent = clock()
                    client.send(game, states)
                    client.flush()
                    # A request's own thinking is no part of its latency.
                    log.sent(game, now, schedule.next_ns + sent - now, sent)
                    schedule.advance()
                    continue
                timeout_ns = min(schedule.next_ns - now, timeout_ns)
            log.passed(now)
            self._idle_turns += len(free) == games
            self._is_polling = True
            for game in client.poll(timeout_ns):
                has_reply[game] = True
                log.received(game, clock())
                free.append(game)
            self._is_polling = False
        self._never_sent = schedule.count_due(stopped_ns)

    def _run_worker(self, log: RequestLog) -> None:
        point, on_first = self._job.point, partial(self._started.set_result, None)
        codec = Codec(self._signature, point.states_per_request)
        exchange = self._worker = WorkerExchange(codec, self._client, log, self._clock, on_first)
        exchange.should_stop = self._stopping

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
        load = self._fleet or self._worker
        step = len(log) + (load.idle_turns if load else self._idle_turns)
        if not (load.is_polling if load else self._is_polling):
            doing = "running its worker, which did not call infer"
            return Activity(doing if point.worker else "making its next state", step)
        if point.served:
            # All other requests may be ahead of its own, and a batch may be under way.
            ahead = math.ceil(point.supply() / point.batch_limit()) + 1
            return Activity("waiting for its agent's reply", step, others_steps=ahead)
        return Activity(RUNNING_THE_MODEL, step)

    def _own_tables(self) -> Tables:
        return self._log.tables() | (self._fleet.tables() if self._fleet else {})
