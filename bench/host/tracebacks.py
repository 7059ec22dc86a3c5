"""Tell the user's part of a traceback from ours."""

import os
import sysconfig
import traceback
from pathlib import Path

_PACKAGE = str(Path(__file__).resolve().parents[1]) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_CALLED_BY_US = {"bench", "socket", "numpy", "torch", "jax"}


def users_traceback(error: BaseException) -> str:
    summary = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = summary
    while link:
        link.stack = users_frames(link.stack)
        link = link.__cause__ or link.__context__
    return "".join(summary.format()).rstrip()


def users_frames(stack: traceback.StackSummary) -> traceback.StackSummary:
    """The stack from the user's first frame on, without ours."""
    if os.environ.get("ACTORBENCH_TRACEBACK"):
        return stack
    kept: list[traceback.FrameSummary] = []
    for frame in stack:
        path = os.path.realpath(frame.filename)
        is_ours = path.startswith(_PACKAGE) and not path.startswith(_PACKAGE + "examples")
        is_plumbing = (
            frame.filename.startswith("<")
            or (path.startswith(_STDLIB) and "site-packages" not in path)
            or any(f"site-packages{os.sep}{name}{os.sep}" in path for name in ("torch", "numpy"))
        )
        if is_ours and frame.name == "_run_child":
            kept.clear()  # what lies above the fork is the launcher's script
        elif not is_ours and (kept or not is_plumbing):
            kept.append(frame)
    return traceback.StackSummary.from_list(kept)


def reraise_if_users(error: BaseException) -> None:
    """A user's signal handler may raise anything, anywhere: even an OSError in a socket's call."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").partition(".")[0] not in _CALLED_BY_US:
        raise error
