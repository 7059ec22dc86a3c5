"""What Python does for a program as it exits. A member is killed instead, so it does this first.

The standard library has no public way to run exit handlers early.
"""

import atexit
import gc
import logging
import multiprocessing.util
import threading
import time
import weakref
from typing import Any

_THREADS_S = 1  # for threads that `Stop` has reached to leave their `finally` blocks


def forget_inherited_handlers() -> None:
    """They belong to the process that forked us, which under torchrun is the user's script."""
    atexit._clear()
    finalize: Any = weakref.finalize  # removes temporary folders, among other things
    for inherited in list(finalize._registry):
        inherited.atexit = False
    finalize._registered_with_atexit = False
    # These register themselves only when they are first imported.
    atexit.register(logging.shutdown)
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]


def run_exit_handlers() -> None:
    """The fork server sets the deadline."""
    # Executors stop their workers through these. They may block, so they get a thread.
    stopping = threading.Thread(target=_stop_executors, daemon=True)
    stopping.start()
    until_s = time.monotonic() + _THREADS_S
    for thread in threading.enumerate():
        if thread is stopping or not (thread.daemon or thread is threading.current_thread()):
            thread.join(max(until_s - time.monotonic(), 0))
    gc.collect()
    atexit._run_exitfuncs()


def _stop_executors() -> None:
    for stop in reversed(getattr(threading, "_threading_atexits", [])):
        stop()
