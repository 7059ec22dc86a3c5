"""Keep measurements of different code or weights apart: the digests of the user's files."""

import os
from collections.abc import Iterable

from bench.analysis.sweep import Sweep
from bench.errors import BadInput
from bench.plan import model_args
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor


def known_and_now(supervisor: Supervisor, run: Sweep) -> tuple[dict[str, str], dict[str, str]]:
    """The digests that the run has kept, and those of all that it is known to read now.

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


def changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [path for path, digest in then.items() if now.get(path) != digest]


def check_unchanged(supervisor: Supervisor, run: Sweep) -> None:
    if paths := changed(*known_and_now(supervisor, run)):
        raise BadInput(
            f"{listed(paths)} changed since {run.folder.path} was begun, so new measurements "
            "could not be compared with its others; restore that, or start a new run"
        )


def listed(paths: Iterable[str]) -> str:
    first, *others = paths
    return f"{first} (and {len(others)} more of your files)" if others else first


def _short(path: str, cwd: str) -> str:
    """Relative where it can be, so that a project which was moved is still the same."""
    path = os.path.normpath(path)
    return path.removeprefix(os.path.join(cwd, "")) if cwd != os.sep else path
