"""A session measures points into one run folder, and analyses each as soon as it is saved."""

import contextlib
import itertools
import secrets
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import TypeVar

from msgspec import structs

from bench.analysis.load import SWEEP_REPORTS
from bench.analysis.metrics.workload import Workload
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report
from bench.analysis.result import PointResult
from bench.analysis.sweep import Sweep, SweepAnalysis
from bench.errors import BenchError
from bench.experiment import launch, user_files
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
from bench.store.headers import SweepDetails, SweepHeader, Tuning, Wire
from bench.store.outputs import Copy

T = TypeVar("T")


class Session:
    """The plan may grow while it is measured, so a script can choose each point from the last."""

    def __init__(
        self, supervisor: Supervisor, run: Sweep, hosts: list[Host], copy: Copy | None
    ) -> None:
        self.run, self.progress = run, Progress()
        self.copy = copy
        self._supervisor, self._hosts = supervisor, hosts
        self._analysis = SweepAnalysis()
        self._run_id = secrets.token_hex(8)
        supervisor.say = self.progress.say
        supervisor.files_read.clear()
        supervisor.files_written.clear()

    @staticmethod
    def begin(
        supervisor: Supervisor,
        command: str,
        plan: Plan,
        curves: dict[str, Curve],
        hosts: list[Host],
        copy: Copy | None = None,
        details: SweepDetails | None = None,
    ) -> "Session":
        """Check the plan against the hosts, and claim a new run folder for it."""
        details = details or SweepDetails(preflight.choose_wire(plan, hosts))
        check_plan(supervisor, plan, details.wire, hosts)
        shared = structs.asdict(launch.describe_run(command, plan, curves, hosts[0]))
        header = SweepHeader(**shared, extra=details, files={}, gpus=max(h.gpus for h in hosts))
        folder = launch.create_folder(plan.options, copy)
        folder.lock()
        folder.write_header(header)
        return Session(supervisor, SavedRun(folder, header, plan), hosts, copy)

    def measure(self, point: Point) -> PointResult:
        """Measure one more repeat, in fresh processes. The result is over all repeats so far.

        A point that the plan lacks is added to it.
        """
        self.index_of(point)
        # A sweep may name one point twice, and then each of the two has its own repeats.
        indexes = [index for index, each in enumerate(self.run.plan.points) if each == point]
        return self.measure_group(self._next_group(indexes))

    def measure_again(self, index: int, title: str, finds_steps: bool = False) -> PointResult:
        """One more repeat of the plan's nth point, which progress shows under that title."""
        return self.measure_group(self._next_group([index]), title, finds_steps)

    def measure_group(
        self, group: GroupId, title: str = "", finds_steps: bool = False
    ) -> PointResult:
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
            finds_steps=finds_steps,
            run_id=self._run_id,
        )
        self.progress.starting(run.plan, group, title)
        supervisor.when = f"during point {group.point + 1}" + (f" ({label})" if label else "")
        self._note_files()
        groups.measure_group(supervisor, job, run.plan.options, run.folder, group)
        self._note_files()
        result = supervisor.while_watching(lambda: self._analysis.result(self.run, group.point))
        self.progress.finished()
        return result

    def leave_out(self, indexes: list[int]) -> None:
        """Give up on those points after a group has failed. The run is complete without them."""
        self._supervisor.abort_group()
        left_out = tuple(sorted({*self.run.header.left_out, *indexes}))
        self._save(structs.replace(self.run.header, left_out=left_out), self.run.plan)

    def results(self) -> list[PointResult]:
        """The result of every measured point, including those from before a resume."""
        return self._supervisor.while_watching(lambda: self._analysis.results(self.run))

    def workloads(self, index: int) -> list[Workload]:
        return self._analysis.workloads(self.run, index)

    def while_watching(self, work: Callable[[], T]) -> T:
        """Run a script's own long work, while still handling signals and failures."""
        return self._supervisor.while_watching(work)

    def report(self) -> Report:
        return SWEEP_REPORTS[self.run.header.command](self._analysis, self.run)

    def index_of(self, point: Point) -> int:
        """The point's index in the plan, to which it is added if it is missing."""
        if point not in self.run.plan.points:
            self.add(point)
        return self.run.plan.points.index(point)

    def add(self, point: Point, tuning: Tuning | None = None) -> None:
        """Append a point to the plan, and save it together with `tuning` in one write."""
        plan, header = self.run.plan.with_point(point), self._header_with(tuning)
        self._hosts = launch.inspect_hosts(self._supervisor, plan)
        preflight.check_point(point, header.extra.wire, self._hosts, self._supervisor.world)
        header = structs.replace(
            header,
            points=[*header.points, asdict(point)],
            swept=list(plan.swept),
            curves=header.curves | read_curves((point,), known=header.curves),
        )
        self._save(header, plan)

    def save_tuning(self, tuning: Tuning) -> None:
        self._save(self._header_with(tuning), self.run.plan)

    def forget_files(self) -> None:
        self._save(structs.replace(self.run.header, files={}), self.run.plan)

    def caution(self, text: str) -> None:
        """Print a warning now, and save it for every report of this folder."""
        header = self.run.header
        if text not in header.cautions:
            self.progress.warn(text)
            self._save(structs.replace(header, cautions=(*header.cautions, text)), self.run.plan)

    def close(self, failure: BenchError | None) -> None:
        """Record any lasting failure and unlock the folder, once all processes have ended."""
        lasting = (
            str(failure).partition("\n")[0].rstrip(":") if failure and failure.is_lasting else None
        )
        if lasting != self.run.header.lasting_failure:
            with contextlib.suppress(BenchError):  # the failure that is to be reported came first
                self._save(structs.replace(self.run.header, lasting_failure=lasting), self.run.plan)
        self.run.folder.remove_drafts()
        self.run.folder.unlock()

    def _note_files(self) -> None:
        known, now = user_files.known_and_now(self._supervisor, self.run)
        if paths := user_files.changed(known, now):
            self.caution(
                f"{user_files.listed(paths)} changed while the run was under way, so its "
                "measurements may not all be of the same code and weights."
            )
        if now.keys() | known.keys() != (self.run.header.files or {}).keys():
            self._save(structs.replace(self.run.header, files=now | known), self.run.plan)

    def _header_with(self, tuning: Tuning | None) -> SweepHeader:
        header = self.run.header
        extra = structs.replace(header.extra, tuning=tuning or header.extra.tuning)
        return structs.replace(header, extra=extra)

    def _next_group(self, indexes: list[int]) -> GroupId:
        candidates = (GroupId(index, repeat) for repeat in itertools.count() for index in indexes)
        return next(group for group in candidates if not self.run.folder.has(*group))

    def _save(self, header: SweepHeader, plan: Plan) -> None:
        self.run.folder.write_header(header)
        self.run = replace(self.run, header=header, plan=plan)


def check_plan(supervisor: Supervisor, plan: Plan, wire: Wire, hosts: list[Host]) -> None:
    for point in plan.points:
        preflight.check_point(point, wire, hosts, supervisor.world)
