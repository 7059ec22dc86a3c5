"""The coordinator: takes one group through one measurement, and returns all that it recorded."""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any

from bench.errors import BadInput
from bench.host import machine
from bench.host.clock import clock_host
from bench.host.probes import ClockServer
from bench.roles.job import Control, Job
from bench.roles.member import Activity
from bench.roles.monitor import Monitor
from bench.store.tables import Record

_START_DELAY_NS = 2_000_000  # for each observer, so that all know the start before it comes


class Coordinator:
    """A member that fails tells its launcher, which ends the group; no call returns an error."""

    def __init__(self, control: Control, address: str) -> None:
        self._control, self._address = control, address
        self._activity: Activity | None = None
        self._answers = 0
        self._phases: list[tuple[str, int]] = []

    def activity(self) -> Activity | None:
        return self._activity

    def measure(self, job: Job) -> Record:
        point, call = job.point, self._control.call
        agents, observers = point.agent_names, point.observer_names
        wall_ns, monitor = time.time_ns(), Monitor(time.perf_counter_ns)
        monitor.prepare(point.world_size, "")

        self._enter("configure")
        doors = self._await(
            (name, call(name, "configure", job, k)) for k, name in enumerate(agents)
        )
        serving = [(name, call(name, "serve")) for name in agents]
        self._await(
            (name, call(name, "configure", job, i, doors[i % len(doors)] if doors else None))
            for i, name in enumerate(observers)
        )
        clock_server = ClockServer(self._address)
        self._probe([*agents, *observers], clock_server)

        monitor.start()
        self._load(job)
        self._ask(agents, "stop")
        self._await(serving)
        monitor.stop()
        self._probe([*agents, *observers], clock_server)
        clock_server.close()

        self._enter("collect")
        records = [Record.decode(data) for data in self._ask([*agents, *observers], "collect")]
        own = Record({**machine.describe(), "clock_host": clock_host()}, monitor.record().tables)
        self._enter("end")
        return self._merge(job, wall_ns, dict(zip(point.ranks, [own, *records])))

    def _load(self, job: Job) -> None:
        observers, call = job.point.observer_names, self._control.call
        start_ns = self._enter("load") + _START_DELAY_NS * len(observers)
        finished = [call(name, "finished") for name in observers]
        if not job.point.worker:
            self._ask(observers, "warm_up_from", start_ns)
        running = [call(name, "run", start_ns) for name in observers]
        if job.point.worker:  # which may take any time to set itself up
            self._outlast([call(name, "started") for name in observers])
            self._ask(observers, "warm_up_from", time.perf_counter_ns())
        self._outlast(finished)
        self._enter("stop")
        self._ask(job.point.agent_names, "drain")
        self._ask(observers, "stop")
        self._outlast(running)

    def _outlast(self, futures: list[Future[Any]]) -> None:
        """A load may last any time; each member watches its own progress."""
        self._activity = None
        for future in futures:
            future.result()

    def _merge(self, job: Job, wall_ns: int, records: dict[str, Record]) -> Record:
        sends = [records[name].tables["sends"] for name in job.point.observer_names]
        if not job.profile and not any((table["episode"] >= 0).any() for table in sends):
            raise BadInput("no request was due in the window; raise --rate or --duration_s")
        meta = {
            "wall_ns": wall_ns,
            "phases": self._phases,
            "transport": job.transport,
            "processes": {name: record.meta for name, record in records.items()},
        }
        found = {
            f"{name}/{kind}": table
            for name, record in records.items()
            for kind, table in record.tables.items()
        }
        return Record(meta, found)

    def _enter(self, phase: str) -> int:
        now_ns = time.perf_counter_ns()
        self._phases.append((phase, now_ns))
        return now_ns

    def _probe(self, names: list[str], server: ClockServer) -> None:
        self._enter("probe clocks")
        for name in names:  # one at a time: probes that compete are loose
            self._ask([name], "probe", server.address)

    def _ask(self, names: list[str], method: str, *args: Any) -> list[Any]:
        return self._await((name, self._control.call(name, method, *args)) for name in names)

    def _await(self, calls: Iterable[tuple[str, Future[Any]]]) -> list[Any]:
        answers = []
        for name, future in list(calls):
            self._answers += 1
            self._activity = Activity(f"waiting for {name}", self._answers, for_others=True)
            answers.append(future.result())
        return answers
