"""`run`: measure every point of a sweep."""

from pathlib import Path

from bench.errors import NoAnswers
from bench.experiment import launch
from bench.experiment.launch import Flags
from bench.experiment.session import Session
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.outputs import Copy


def begin(supervisor: Supervisor, flags: Flags, always_copy: bool = False) -> Session:
    plan, curves, hosts = launch.prepare(supervisor, launch.plan_for(supervisor, flags))
    copy = launch.named_copy(plan.options, flags)
    if always_copy and not copy:
        copy = Copy(Path(plan.options.output_file_path), is_named=False)
    return Session.begin(supervisor, "run", plan, curves, hosts, copy)


def script(session: Session) -> None:
    missing = session.run.missing()
    session.progress.expect(len(missing))
    for group in missing:
        if group.point in session.run.header.left_out:
            continue
        try:
            session.measure_group(group)
        except NoAnswers as error:
            if len(session.run.plan.points) == 1:
                raise
            session.leave_out([group.point])
            text = f"Point {group.point + 1} is invalid: {str(error).partition(': ')[2]}"
            session.save(cautions=(*session.run.header.cautions, text))
