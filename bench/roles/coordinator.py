"""The coordinator: takes one group through one measurement, and returns all that it recorded.

A group is the processes of one measurement, and a member is one of them.
"""

import itertools
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import Any, Protocol

import numpy as np

from bench.engine.activity import Activity
from bench.errors import BadInput, NoAnswers
from bench.host.probes import ClockServer
from bench.plan.settings import Point
from bench.roles.agent import Agent
from bench.roles.job import Collected, Job
from bench.roles.learner import Learner
from bench.roles.member import ROWS_AT_ONCE, Member
from bench.roles.monitor import Monitor, describe_process
from bench.roles.observer import Observer
from bench.store.archive import Archive
from bench.store.headers import CutShort, GroupHeader, ProcessHeader
from bench.store.tables import ANSWERED, COLUMNS, by_game, dtype_of

_START_DELAY_NS = 2_000_000  # for each observer, so that all know the start before it comes
_TIMEOUTS_TO_COLLECT = 10  # a member may need so many, since it first times its model


class Control(Protocol):
    def call(self, name: str, method: Callable[..., Any], *args: Any) -> Future[Any]:
        """Call that method of the named member."""


class Coordinator:
    """A member that fails tells its launcher, which ends the group; no call returns an error."""

    def __init__(self, control: Control, address: str) -> None:
        self._control, self._address = control, address
        self._activity: Activity | None = None
        self._answers = 0
        self._phases: list[tuple[str, int]] = []

    def activity(self) -> Activity | None:
        return self._activity

    def measure(
        self, job: Job, spare_ranks: int, rendezvous: tuple[str, int]
    ) -> Archive[GroupHeader]:
        """`spare_ranks` and `rendezvous` say how the group was launched, for its header."""
        point, call = job.point, self._control.call
        agents, observers = point.agent_names, point.observer_names
        wall_ns, monitor = time.time_ns(), Monitor(time.perf_counter_ns)
        monitor.prepare(point.world_size, "")

        self._enter("configure")
        endpoints = self._await_long(
            [call(name, Agent.configure, job, k) for k, name in enumerate(agents)]
        )
        serving = [(name, call(name, Agent.serve)) for name in agents]
        own_agents, contract = itertools.cycle(endpoints or [None]), None
        if point.target:
            (contract,) = self._await_long([call(observers[0], Observer.inspect_target, job)])
        self._await_long(
            [
                call(name, Observer.configure, job, i, next(own_agents), contract)
                for i, name in enumerate(observers)
            ]
        )
        if point.train_batch:
            self._set_up_learner(job)
        members, clock_server = list(point.roles)[1:], ClockServer(self._address)
        self._probe(members, clock_server)

        monitor.start()
        cut_short = self._run_load(job)
        self._ask(agents, Agent.stop)
        self._await(serving)
        monitor.stop()
        self._probe(members, clock_server)
        clock_server.close()

        self._enter("collect")
        collecting = [(name, call(name, Member.collect)) for name in members]
        collected = self._await(collecting, _TIMEOUTS_TO_COLLECT)
        archives: dict[str, Archive[ProcessHeader]] = {
            "coordinator": Archive(describe_process(), monitor.tables()),
            **{name: self._fetch(name, each) for name, each in zip(members, collected)},
        }
        self._enter("end")
        if not job.profile:
            _check_window(point, archives)
        header = GroupHeader(
            wall_ns=wall_ns,
            phases=self._phases,
            transport=job.transport,
            processes={name: archive.header for name, archive in archives.items()},
            spare_ranks=spare_ranks,
            store=rendezvous,
            cut_short=cut_short,
            prorates_requests=True,
            target=contract.header if contract else None,
        )
        tables = {
            f"{name}/{kind}": table
            for name, archive in archives.items()
            for kind, table in archive.tables.items()
        }
        self._activity = Activity(
            "saving the measurement", self._answers, others_steps=_TIMEOUTS_TO_COLLECT
        )
        return Archive(header, tables)

    def _set_up_learner(self, job: Job) -> None:
        point, call = job.point, self._control.call
        (facts,) = self._ask(point.model_runners[:1], Member.weight_facts)
        (address,) = self._await_long([call("learner", Learner.configure, job, facts)])
        for index, name in enumerate([*point.observer_names, *point.agent_names]):
            self._ask([name], Member.join_learner, address, index)

    def _fetch(self, name: str, collected: Collected) -> Archive[ProcessHeader]:
        """The member's whole tables."""
        tables = {}
        for kind, part in collected.first_rows.items():
            table = tables[kind] = np.empty(collected.lengths[kind], dtype_of(COLUMNS[kind]))
            table[: len(part) // table.itemsize] = np.frombuffer(part, table.dtype)
            for first in range(ROWS_AT_ONCE, len(table), ROWS_AT_ONCE):
                (part,) = self._ask([name], Member.rows_from, kind, first)
                table[first : first + ROWS_AT_ONCE] = np.frombuffer(part, table.dtype)
        return Archive(collected.header, tables)

    def _run_load(self, job: Job) -> CutShort:
        """An observer that reaches its limit of recorded requests cuts that phase short for all."""
        observers, call = job.point.observer_names, self._control.call
        warm_up_cuts = [call(name, Observer.warm_up_cut) for name in observers]
        window_cuts = [call(name, Observer.window_cut) for name in observers]
        start_ns = self._enter("load") + _START_DELAY_NS * len(observers)
        finished = [call(name, Observer.finished) for name in observers]
        if not job.point.worker:
            self._ask(observers, Observer.warm_up_from, start_ns)
        running = [call(name, Observer.run, start_ns) for name in observers]
        learners = ["learner"] if job.point.train_batch else []
        running += [call(name, Learner.run) for name in learners]
        finished += [call(name, Learner.finished) for name in learners if not job.profile]
        if job.point.worker:  # a worker may take any time to set itself up, so wait until all send
            self._await_long([call(name, Observer.started) for name in observers])
            self._ask(observers, Observer.warm_up_from, time.perf_counter_ns())
        cut_short: CutShort = ()
        self._await_all_or_any(finished, warm_up_cuts + window_cuts)
        if any(cut.done() for cut in warm_up_cuts):
            self._ask(observers, Observer.measure_from, time.perf_counter_ns())
            cut_short += ("warm_up",)
        if not self._await_all_or_any(finished, window_cuts):
            cut_short += ("window",)
        self._enter("stop")
        self._ask(job.point.agent_names, Agent.drain)
        self._ask([*observers, *learners], Member.stop)
        self._await_long(running)
        return cut_short

    def _await_long(self, futures: list[Future[Any]]) -> list[Any]:
        """Setting up and the load may last any time; each member watches its own progress."""
        self._activity = None
        return [future.result() for future in futures]

    def _await_all_or_any(self, futures: list[Future[Any]], signals: list[Future[Any]]) -> bool:
        """Wait for all of `futures`, or for any of `signals`. True if all the futures are done."""
        self._activity = None
        for future in futures:
            for done in wait([future, *signals], return_when=FIRST_COMPLETED).done:
                done.result()  # raises if a peer is lost
        return all(future.done() for future in futures)

    def _enter(self, phase: str) -> int:
        now_ns = time.perf_counter_ns()
        self._phases.append((phase, now_ns))
        return now_ns

    def _probe(self, names: list[str], server: ClockServer) -> None:
        self._enter("probe clocks")
        for name in names:  # one at a time: concurrent probes are less accurate
            self._ask([name], Member.probe, server.address)

    def _ask(self, names: list[str], method: Callable[..., Any], *args: Any) -> list[Any]:
        return self._await((name, self._control.call(name, method, *args)) for name in names)

    def _await(self, calls: Iterable[tuple[str, Future[Any]]], steps: int = 1) -> list[Any]:
        answers = []
        for name, future in list(calls):
            self._answers += 1
            self._activity = Activity(f"waiting for {name}", self._answers, others_steps=steps)
            answers.append(future.result())
        return answers


def _check_window(point: Point, archives: dict[str, Archive[ProcessHeader]]) -> None:
    sends = [archives[name].tables["sends"] for name in point.observer_names]
    if point.target:
        _check_some_were_answered(point, [archives[name] for name in point.observer_names])
    if point.train_batch:
        if len(archives["learner"].tables["steps"]) < 2:
            raise BadInput(
                "the load reached the limit of recorded requests before the learner's second "
                "step; lower --train_batch"
            )
    elif not any((table["episode"] >= 0).any() for table in sends):
        flags = "--rate or --duration_s" if point.rate else "--duration_s"
        raise BadInput(f"no request was due in the window; raise {flags}")


def _check_some_were_answered(point: Point, observers: list[Archive[ProcessHeader]]) -> None:
    for each in observers:
        is_measured = by_game(each.tables["sends"])["episode"] >= 0
        if (by_game(each.tables["outcomes"])["failure"][is_measured] == ANSWERED).any():
            return
    if first := next(filter(None, (each.header.first_failure for each in observers)), None):
        raise NoAnswers(f"{point.target} answered no measured request. The first failure: {first}")
