"""Keep measurements of different code or weights apart: the digests of the user's files."""

import os
from collections.abc import Iterable

from bench.analysis.sweep import Sweep
from bench.errors import BadInput
from bench.plan import model_args
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor


def digests_now(supervisor: Supervisor, run: Sweep) -> dict[str, str]:
    """Of the files that the settings name, that members have read, or that the run knows."""
    named = [
        *preflight.files_of(run.plan.points),
        *model_args.texts_of(run.plan.options.model_args),
    ]
    paths = {*named, *supervisor.files_read, *(run.header.files or {})}
    return supervisor.digests(sorted({_short(path, run.header.cwd) for path in paths if path}))


def changed(then: dict[str, str], now: dict[str, str]) -> list[str]:
    return [path for path, digest in then.items() if now.get(path) != digest]


def check_unchanged(supervisor: Supervisor, run: Sweep) -> None:
    if paths := changed(run.header.files or {}, digests_now(supervisor, run)):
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
