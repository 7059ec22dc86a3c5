"""A session measures points into one run folder, and analyses each as soon as it is saved."""

import itertools
import secrets
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from msgspec import structs

from bench.analysis.load import SWEEP_REPORTS
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report
from bench.analysis.result import PointResult
from bench.analysis.sweep import Sweep, SweepAnalysis
from bench.experiment import launch
from bench.experiment.progress import Progress
from bench.plan.curve import read_curves
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.processes.messages import Host
from bench.processes.supervisor import groups, preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.roles.job import Job
from bench.store.curve import Curve
from bench.store.folder import PROFILE_PASS, GroupId
from bench.store.headers import SweepDetails, SweepHeader, Wire


class Session:
    """The plan may grow while it is measured, so a script can choose each point from the last."""

    def __init__(
        self, supervisor: Supervisor, run: Sweep, hosts: list[Host], copy: Path | None
    ) -> None:
        self.run, self.progress = run, Progress()
        self.copy = copy  # a second place for report.json
        self._supervisor, self._hosts = supervisor, hosts
        self._analysis = SweepAnalysis()
        self._run_id = secrets.token_hex(8)
        supervisor.say = self.progress.say

    @staticmethod
    def begin(
        supervisor: Supervisor,
        command: str,
        plan: Plan,
        curves: dict[str, Curve],
        hosts: list[Host],
        copy: Path | None = None,
        tables: Sequence[Sequence[int]] = (),
        train_ms: float = 0.0,
    ) -> "Session":
        """Check the plan against the hosts, and claim a new run folder for it."""
        wire = preflight.choose_wire(plan, hosts)
        check_plan(supervisor, plan, wire, hosts)
        shared = structs.asdict(launch.describe_run(command, plan, curves, hosts[0]))
        header = SweepHeader(
            **shared, extra=SweepDetails(wire, tuple(map(tuple, tables)), train_ms)
        )
        folder = launch.create_folder(plan.options, copy)
        folder.write_header(header)
        return Session(supervisor, SavedRun(folder, header, plan), hosts, copy)

    def measure(self, point: Point) -> PointResult:
        """Measure one more repeat, in fresh processes. The result is over all repeats so far.

        A point that the plan lacks is added to it.
        """
        if point not in self.run.plan.points:
            self._add(point)
        # A sweep may name one point twice, and then each of the two has its own repeats.
        indexes = [index for index, each in enumerate(self.run.plan.points) if each == point]
        candidates = (GroupId(index, repeat) for repeat in itertools.count() for index in indexes)
        return self.measure_group(next(g for g in candidates if not self.run.folder.has(*g)))

    def measure_group(self, group: GroupId) -> PointResult:
        """Measure that repeat of a planned point, or its profile pass."""
        run, supervisor = self.run, self._supervisor
        point, label = run.plan.points[group.point], run.plan.label(group.point)
        job = Job(
            point=point,
            transport=preflight.resolve_transport(point, run.header.extra.wire),
            model_args=run.plan.options.model_args,
            curves=run.header.curves,
            think_times=run.plan.think_times[point.think_from] if point.think_from else None,
            profile=group.repeat == PROFILE_PASS,
            run_id=self._run_id,
        )
        self.progress.starting(run.plan, group)
        supervisor.when = f"during point {group.point + 1}" + (f" ({label})" if label else "")
        groups.measure_group(supervisor, job, run.plan.options, run.folder, group)
        result = supervisor.while_watching(lambda: self._analysis.result(run, group.point))
        self.progress.finished()
        return result

    def leave_out(self, indexes: list[int]) -> None:
        """Give up on those points after a group has failed. The run is complete without them."""
        self._supervisor.abort_group()
        self._save(structs.replace(self.run.header, left_out=tuple(indexes)), self.run.plan)

    def results(self) -> list[PointResult]:
        """Of all points that have been measured, also by an earlier session of this folder."""
        return self._supervisor.while_watching(lambda: self._analysis.results(self.run))

    def report(self) -> Report:
        return SWEEP_REPORTS[self.run.header.command](self._analysis, self.run)

    def _add(self, point: Point) -> None:
        plan, header = self.run.plan.with_point(point), self.run.header
        self._hosts = launch.inspect_hosts(self._supervisor, plan)
        preflight.check_point(point, header.extra.wire, self._hosts, self._supervisor.world)
        header = structs.replace(
            header,
            points=[*header.points, asdict(point)],
            swept=list(plan.swept),
            curves=header.curves | read_curves((point,), known=header.curves),
        )
        self._save(header, plan)

    def _save(self, header: SweepHeader, plan: Plan) -> None:
        self.run.folder.write_header(header)
        self.run = replace(self.run, header=header, plan=plan)


def check_plan(supervisor: Supervisor, plan: Plan, wire: Wire, hosts: list[Host]) -> None:
    for point in plan.points:
        preflight.check_point(point, wire, hosts, supervisor.world)
