"""`advise`: measure one workload with and without a server."""

from dataclasses import replace

from bench.analysis.sweep import question_of
from bench.analysis.verdicts.advice import still_to_measure
from bench.errors import FAILURES_OF_A_SETTING, BadInput
from bench.experiment import launch
from bench.experiment.launch import Flags
from bench.experiment.session import Session
from bench.plan import alternatives
from bench.plan.config import read_config
from bench.plan.settings import SETTINGS
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.folder import PROFILE_PASS, GroupId
from bench.store.headers import SweepDetails


def begin(supervisor: Supervisor, flags: Flags) -> Session:
    train_ms = 0.0
    if "train_ms" in flags and not _has_learner(flags):  # then it is only added to each row's time
        train_ms = SETTINGS["train_ms"].read(flags["train_ms"])
        flags = {name: text for name, text in flags.items() if name != "train_ms"}
    given = launch.plan_for(supervisor, flags, alternatives.DEFAULTS)
    if any(point.target for point in given.points):
        raise BadInput(
            "advise weighs servers of our own; to set a target beside one, use "
            "`actorbench --target default,URL`"
        )
    if any(point.control_hz for point in given.points):
        raise BadInput("advise ranks by the rate, which robots fix; use `tune --starved 0.01`")
    largest = alternatives.workloads_of(given)[0]
    default, curves, hosts = launch.prepare(supervisor, replace(given, points=(largest,), named=()))
    direct, on_cuda = preflight.direct_transport(largest, hosts), preflight.on_cuda(largest, hosts)
    plan, tables = alternatives.alternatives(given, direct, on_cuda, default.points[0].transport)
    copy = launch.named_copy(plan.options, flags)
    details = SweepDetails(preflight.choose_wire(plan, hosts), tuple(map(tuple, tables)), train_ms)
    return Session.begin(supervisor, "advise", plan, curves, hosts, copy, details)


def _has_learner(flags: Flags) -> bool:
    config = SETTINGS["config"].read(flags["config"]) if "config" in flags else None
    return "train_batch" in flags or bool(config and "train_batch" in read_config(config).values)


def script(session: Session) -> None:
    """Round after round, measure the rows whose next repeat could change the advice."""
    question, given_up = question_of(session.run), list[int]()
    session.progress.expect(len(session.run.missing()))
    while wanted := [i for i in still_to_measure(question, session.results()) if i not in given_up]:
        for index in wanted:
            if index not in given_up:
                group = next(each for each in session.run.missing() if each.point == index)
                given_up += _measure(session, group)
    for group in session.run.missing():
        if group.repeat == PROFILE_PASS and group.point not in given_up:
            session.measure_group(group)


def _measure(session: Session, group: GroupId) -> list[int]:
    """Measure one group, and return the points to give up on.

    `advise` adds the rows with graphs or overlap itself, so their failure does not end the run.
    """
    points = session.run.plan.points
    name = "cuda_graphs" if points[group.point].cuda_graphs else "overlap"
    alike = [index for index, point in enumerate(points) if getattr(point, name)]
    try:
        session.measure_group(group)
    except FAILURES_OF_A_SETTING as error:
        if group.point not in alike:
            raise
        session.progress.warn(f"leaving out {name.replace('cuda_graphs', 'CUDA graphs')}: {error}")
        session.leave_out(alike)
        return alike
    return []
