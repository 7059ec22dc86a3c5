"""What a process of ours asks of the operating system."""

import contextlib
import ctypes
import gc
import io
import os
import resource
import secrets
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

_SET_PDEATHSIG, _SET_NAME, _SET_TIMERSLACK = 1, 15, 29
_LONGEST_EXIT_S = 60
_frozen_files: list[weakref.ref[Any]] = []


def _prctl(option: int, argument: object) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, argument, 0, 0, 0)


def end_with_parent(signum: int) -> None:
    _prctl(_SET_PDEATHSIG, ctypes.c_ulong(signum))


def set_name(name: str) -> None:
    """What `ps` and `top` show."""
    _prctl(_SET_NAME, name.encode())


def sharpen_timers() -> None:
    """Linux lets a timed wait run 50 microseconds over, a quarter of `--max_wait_ms 0.2`."""
    _prctl(_SET_TIMERSLACK, ctypes.c_ulong(1000))


def interpreter_command(function: str, *args: int | float | str | None) -> list[str]:
    """For a new Python with our import path, which exits with what "MODULE:NAME" returns.

    Unlike a fork, it inherits none of our threads, exit handlers or CUDA state. Its own forks end
    just after their exit handlers, since unloading torch would take each of them half a second.
    """
    module, _, name = function.partition(":")
    path = [*map(os.path.abspath, sys.path), str(Path(__file__).parents[2])]
    script = (
        f"import atexit, os, sys; sys.path[:] = {path!a}; "
        f"from {__name__} import close_files_and_exit; atexit.register(close_files_and_exit); "
        f"from {module} import {name}; os._exit({name}(*{args!a}) or 0)"
    )
    return [sys.executable, "-u", "-c", script]


def freeze_objects() -> None:
    """Hide all present objects from the garbage collector, which would else pause a batch to walk
    through them. Open files are still closed at exit.
    """
    _frozen_files.extend(map(weakref.ref, _files()))
    gc.freeze()


def _files() -> list[Any]:
    """The file objects that the garbage collector knows of."""
    base = io.IOBase.__mro__[1]  # unlike that abstract class, its base is quick to test for
    return [each for each in gc.get_objects() if issubclass(type(each), base)]


def close_files_and_exit() -> None:
    """Python's own clean-up would close the files that are still open, and so write their ends."""
    files = _files() + [file for ref in _frozen_files if (file := ref()) is not None]
    # Each layer before the one that it writes to: text, then such as gzip, then the file itself.
    files.sort(key=lambda f: (not isinstance(f, io.TextIOBase), type(f).__module__ == "_io"))
    for file in files:
        with contextlib.suppress(Exception):
            if file.writable() and not isinstance(file, io.RawIOBase):
                file.close()
    os._exit(1)


def scratch_path() -> str:
    """For temporary files. The first process that needs this folder makes it."""
    return os.path.join(tempfile.gettempdir(), f"actorbench-{secrets.token_hex(8)}")


def raise_file_limit() -> int:
    """Raise the soft limit as far as is allowed and useful, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 8192 if hard == resource.RLIM_INFINITY else min(hard, 8192)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def wait_for(pid: int, beat: Callable[[], None]) -> int | None:
    """A child's exit code, or None if it is stuck.

    One that uses a GPU may take many seconds to end, so `beat` is called all the while.
    """
    deadline_s = time.monotonic() + _LONGEST_EXIT_S
    while time.monotonic() < deadline_s:
        done, status = os.waitpid(pid, os.WNOHANG)
        if done:
            return os.waitstatus_to_exitcode(status)
        beat()
        time.sleep(0.002)
    return None


def ending_signals() -> list[signal.Signals]:
    """Those that ask us to end. Under nohup, SIGHUP is ignored and stays so."""
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        return [signal.SIGINT, signal.SIGTERM]
    return [signal.SIGINT, signal.SIGTERM, signal.SIGHUP]


@contextlib.contextmanager
def noting_signals() -> Iterator[list[str]]:
    """Collect the names of signals that ask us to end, for a loop to act on when it is ready."""
    names: list[str] = []

    def note(signum: int, frame: object) -> None:
        names.append(signal.Signals(signum).name)

    previous = {}
    if threading.current_thread() is threading.main_thread():
        previous = {signum: signal.signal(signum, note) for signum in ending_signals()}
    try:
        yield names
    finally:
        for signum, handler in previous.items():
            signal.signal(signum, handler or signal.SIG_DFL)


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """The garbage collector never looks at what this imports, which saves a sixth of the time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def share_the_gpu() -> None:
    """By default, each process that uses JAX takes three quarters of the GPU's memory at once."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
