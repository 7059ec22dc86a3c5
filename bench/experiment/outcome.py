"""Run a command's script, and keep what it finished even if it ends early."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.analysis.report import Report
from bench.errors import BadInput, BenchError
from bench.experiment.session import Session
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.outputs import Copy


@dataclass(frozen=True)
class Outcome:
    report: Report
    folder: Path
    copy: Copy | None
    error: BenchError | None = None  # what ended it early


def conduct(
    begin: Callable[[Supervisor], Session], script: Callable[[Session], None], is_new: bool = True
) -> Outcome:
    """Raises if there is nothing to report. A new folder is then removed again."""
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
    if isinstance(failure, BadInput) and session.run.folder.is_empty():
        if is_new:
            session.run.folder.discard()
        raise failure
    return Outcome(session.report(), session.run.folder.path, session.copy, failure)
