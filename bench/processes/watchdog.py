"""A child's own thread that shows it is alive, and notices when it makes no progress."""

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
from bench.host.tracebacks import users_frames
from bench.host.waiting import readable
from bench.processes.channel import BEAT_S, Channel
from bench.processes.failure import from_exception
from bench.processes.messages import Beat, Blame, EndGroup, Failure, Joining

_PATIENCE_S = 1  # lets whoever is waited for report its own hang first


class Watchdog:
    def __init__(self, name: str, timeout_s: float, parent: Channel) -> None:
        self.activity: Callable[[], Activity | None] | None = None  # None while it joins
        self.parent = parent
        self.should_exit = threading.Event()  # set when the parent says that the work is over
        self._name, self._timeout_s = name, timeout_s
        self.start_thread(self._watch)

    def start_thread(self, work: Callable[[], object]) -> None:
        """If it raises, the whole process fails."""

        def run() -> None:
            try:
                work()
            except BaseException as error:
                self.fail_with(error)

        threading.Thread(target=run, daemon=True).start()

    def fail_with(self, error: BaseException) -> NoReturn:
        self._fail(from_exception(self._name, error))

    def _fail(self, failure: Failure) -> NoReturn:
        """RPC's own shutdown hangs once a peer is gone, so a failure ends the process at once."""
        self.parent.send(failure)
        os._exit(1)

    def _watch(self) -> None:
        parent, seen, since_s, most_files = self.parent, None, _own_time_s(), 0
        while parent.is_open and parent.send(Beat()):
            if self.activity is None:  # the supervisor watches the whole group's progress
                if (files := psutil.Process().num_fds()) > most_files:
                    most_files = files
                    parent.send(Joining())
            elif (activity := self.activity()) is None or activity != seen:
                seen, since_s = activity, _own_time_s()
            elif _own_time_s() - since_s >= self._limit_s(activity):
                self._fail(self._hang(activity))
            if readable([parent], BEAT_S) and EndGroup(went_well=True) in parent.read():
                self.should_exit.set()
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
