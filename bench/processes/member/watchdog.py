"""A member's own thread that shows it is alive, and notices when it makes no progress."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

import psutil

from bench.devices.protocol import MODEL_THREAD
from bench.engine.activity import RUNNING_THE_MODEL, Activity
from bench.host.cpu_time import waited_for_a_core_ns
from bench.processes.channel import BEAT_S, Channel
from bench.processes.failure import users_frames
from bench.processes.messages import Beat, Blame, Failure, Joining

_PATIENCE_S = 1  # lets whoever is waited for report its own hang first


class Watchdog:
    def __init__(self, name: str, timeout_s: float, fork_server: Channel) -> None:
        self.activity: Callable[[], Activity | None] | None = None  # None while it joins
        self._name, self._timeout_s, self._fork_server = name, timeout_s, fork_server
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def fail(self, failure: Failure) -> NoReturn:
        """RPC's own shutdown hangs once a peer is gone, so a failure ends the process at once."""
        self._fork_server.send(failure)
        os._exit(1)

    def _watch(self) -> None:
        seen, since_s, most_files = None, _own_time_s(), 0
        while self._fork_server.send(Beat()):
            if self.activity is None:  # the supervisor watches the whole group's progress
                if (files := psutil.Process().num_fds()) > most_files:
                    most_files = files
                    self._fork_server.send(Joining())
            elif (activity := self.activity()) is None or activity != seen:
                seen, since_s = activity, _own_time_s()
            elif _own_time_s() - since_s >= self._limit_s(activity):
                self.fail(self._hang(activity))
            time.sleep(BEAT_S)
        os._exit(1)

    def _limit_s(self, activity: Activity) -> float:
        if activity.limit_s:
            return max(self._timeout_s, activity.limit_s)
        if activity.others_steps:
            return activity.others_steps * self._timeout_s + _PATIENCE_S
        return self._timeout_s

    def _hang(self, activity: Activity) -> Failure:
        models = [thread for thread in threading.enumerate() if thread.name == MODEL_THREAD]
        # While it sets up, too, the main thread may be waiting for the model's.
        frames = "".join(_stack_of(thread) for thread in models)
        if not (models and activity.doing == RUNNING_THE_MODEL):
            frames += _stack_of(threading.main_thread())
        return Failure(
            Blame.CONSEQUENCE if activity.others_steps else Blame.HANG,
            f"{self._name} hung for {self._limit_s(activity):g} s while {activity.doing}",
            frames + "If it is only slow, raise --timeout_s.",
        )


def _own_time_s() -> float:
    """A clock that stands still while the main thread could run but has no core."""
    return time.monotonic() - waited_for_a_core_ns() / 1e9


def _stack_of(thread: threading.Thread) -> str:
    frame = sys._current_frames()[thread.ident or 0]
    return "".join(users_frames(traceback.extract_stack(frame)).format())
