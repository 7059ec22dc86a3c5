"""A session measures points into one run folder, and analyses each as soon as it is saved."""

import contextlib
import itertools
import os
import secrets
import shlex
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from msgspec import structs

from bench.analysis.load import SWEEP_REPORTS
from bench.analysis.metrics.workload import Workload
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report, SweepReport
from bench.analysis.result import PointResult
from bench.analysis.sweep import Sweep, SweepAnalysis
from bench.errors import BadInput, BenchError, RunFailed
from bench.experiment import launch
from bench.experiment.progress import Progress
from bench.plan import model_args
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
from bench.store.outputs import Copy
from bench.version import VERSION


class Session:
    """The plan may grow while it is measured, so a script can choose each point from the last."""

    def __init__(self, supervisor: Supervisor, run: Sweep, copy: Copy | None) -> None:
        self.supervisor, self.run, self.copy = supervisor, run, copy
        self.progress = Progress()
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
        copy: Copy | None,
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
        return Session(supervisor, SavedRun(folder, header, plan), copy)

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
        run, supervisor = self.run, self.supervisor
        point, label = run.plan.points[group.point], run.plan.label(group.point)
        job = Job(
            point=point,
            transport=preflight.resolve_transport(point, run.header.extra.wire),
            model_args=run.plan.options.model_args,
            curves=run.header.curves,
            think_times=run.plan.think_times[point.think_from] if point.think_from else None,
            profile=group.repeat == PROFILE_PASS,
            finds_steps=finds_steps,
            timeout_s=run.plan.options.timeout_s,
            run_id=self._run_id,
        )
        if (release := run.header.versions.actorbench) != VERSION:
            self._caution(
                f"actorbench {release} began this run and {VERSION} went on with it. Their own "
                "costs differ, which may explain a small difference between its measurements."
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
        self.supervisor.abort_group()
        self.save(left_out=tuple(sorted({*self.run.header.left_out, *indexes})))

    def results(self) -> list[PointResult]:
        """The result of every measured point, including those from before a resume."""
        return self.supervisor.while_watching(lambda: self._analysis.results(self.run))

    def workloads(self, index: int) -> list[Workload]:
        return self._analysis.workloads(self.run, index)

    def report(self) -> Report:
        return SWEEP_REPORTS[self.run.header.command](self._analysis, self.run)

    def index_of(self, point: Point) -> int:
        """The point's index in the plan, to which it is added if it is missing."""
        if point not in self.run.plan.points:
            self.add(point)
        return self.run.plan.points.index(point)

    def add(self, point: Point, **changes: Any) -> None:
        """Append a point to the plan, and save it in one write with those changes to the header."""
        plan, header = self.run.plan.with_point(point), self.run.header
        hosts = launch.inspect_hosts(self.supervisor, plan)
        preflight.check_point(point, header.extra.wire, hosts, self.supervisor.world)
        self.save(
            points=[*header.points, asdict(point)],
            swept=list(plan.swept),
            curves=header.curves | read_curves((point,), known=header.curves),
            **changes,
        )
        self.run = replace(self.run, plan=plan)

    def save(self, **changes: Any) -> None:
        """Change those fields of the header, in run.json too."""
        header = structs.replace(self.run.header, **changes)
        self.run.folder.write_header(header)
        self.run = replace(self.run, header=header)

    def close(self, failure: BenchError | None) -> None:
        """Record any lasting failure and unlock the folder, once all processes have ended."""
        lasting = (
            str(failure).partition("\n")[0].rstrip(":") if failure and failure.is_lasting else None
        )
        if lasting != self.run.header.lasting_failure:
            with contextlib.suppress(BenchError):  # the failure that is to be reported came first
                self.save(lasting_failure=lasting)
        self.run.folder.remove_drafts()
        self.run.folder.unlock()

    def _caution(self, text: str) -> None:
        """Warn once now, and in every report of this folder."""
        if text not in self.run.header.cautions:
            self.progress.warn(text)
            self.save(cautions=(*self.run.header.cautions, text))

    def _note_files(self) -> None:
        known, now = _digests(self.supervisor, self.run)
        if names := _changed_files(known, now):
            self._caution(
                f"{names} changed while the run was under way, so its "
                "measurements may not all be of the same code and weights."
            )
        if now.keys() | known.keys() != (self.run.header.files or {}).keys():
            self.save(files=now | known)

    def _next_group(self, indexes: list[int]) -> GroupId:
        candidates = (GroupId(index, repeat) for repeat in itertools.count() for index in indexes)
        return next(group for group in candidates if not self.run.folder.has(*group))


def check_plan(supervisor: Supervisor, plan: Plan, wire: Wire, hosts: list[Host]) -> None:
    for point in plan.points:
        preflight.check_point(point, wire, hosts, supervisor.world)


@dataclass(frozen=True)
class Outcome:
    report: Report
    folder: Path
    copy: Copy | None
    error: BenchError | None = None  # what ended it early


def run_session(
    begin: Callable[[Supervisor], Session], script: Callable[[Session], None], is_new: bool = True
) -> Outcome:
    """Run a command's script, and keep what it finished even if it ends early.

    Raises if there is nothing to report. A new folder is then removed again.
    """
    session, failure = None, None
    try:
        with Supervisor() as supervisor:
            session = begin(supervisor)
            try:
                script(session)
            finally:
                session.progress.close()
    except BenchError as error:
        if session is None:
            raise
        failure = error
    finally:
        if session:
            session.close(failure)
    # A target that cannot be reached is as likely to be a typing error as bad input is.
    is_a_false_start = isinstance(failure, BadInput) or session.run.plan.points[0].target
    if failure and is_a_false_start and session.run.folder.is_empty():
        if is_new:
            session.run.folder.discard()
        raise failure
    with naming_folder_if_interrupted(session.run.folder.path):
        report = session.report()
    return Outcome(report, session.run.folder.path, session.copy, failure or _invalid(report))


@contextlib.contextmanager
def naming_folder_if_interrupted(folder: Path) -> Iterator[None]:
    """For work after the measuring, so that the user knows that Ctrl-C has lost nothing."""
    try:
        yield
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"`report {shlex.quote(str(folder))}` shows what was measured")
        raise


def _invalid(report: Report) -> RunFailed | None:
    """To `tune`, a load that makes a target fail is only one that it cannot choose."""
    if type(report) is not SweepReport:
        return None
    invalid = {result.point for result in report.results if result.invalid}
    points = ", ".join(
        map(str, sorted(invalid | {index + 1 for index in report.run.header.left_out}))
    )
    return (
        RunFailed(f"too many requests failed at point {points}, which is invalid")
        if points
        else None
    )


def _digests(supervisor: Supervisor, run: Sweep) -> tuple[dict[str, str], dict[str, str]]:
    """The digests of the user's files: those that the run has saved, and the current ones.

    A file that the user's code writes, such as a log that `model_args` names, is in neither.
    """
    cwd, kept = run.header.cwd, run.header.files or {}
    paths = {*kept, *supervisor.files_read}
    if run.folder.is_empty():  # later, `kept` has those that count
        paths.update(model_args.texts_of(run.plan.options.model_args))
    paths.update(preflight.files_of(run.plan.points))
    now = supervisor.digests(sorted({_short(path, cwd) for path in paths if path}))
    outputs = {_short(path, cwd) for path in supervisor.files_written}
    known, now = ({p: each[p] for p in each if p not in outputs} for each in (kept, now))
    return known, now


def _changed_files(then: dict[str, str], now: dict[str, str]) -> str:
    """Their names for a message, or empty text if none has changed."""
    paths = [path for path, digest in then.items() if now.get(path) != digest]
    if len(paths) > 1:
        return f"{paths[0]} (and {len(paths) - 1} more of your files)"
    return "".join(paths)


def check_files_unchanged(supervisor: Supervisor, run: Sweep) -> None:
    """Keep measurements of different code or weights apart."""
    if names := _changed_files(*_digests(supervisor, run)):
        raise BadInput(
            f"{names} changed since {run.folder.path} was begun, so new measurements "
            "could not be compared with its others; restore that, or start a new run"
        )


def _short(path: str, cwd: str) -> str:
    """Relative where it can be, so that a project which was moved is still the same."""
    path = os.path.normpath(path)
    return path.removeprefix(os.path.join(cwd, "")) if cwd != os.sep else path
