"""CPU time beyond a process's own: its children's, and how long its cores were idle."""

import contextlib
import os
import time

import psutil

_LOOK_AGAIN_S = 1.0  # finding the children means reading every process of the host


class ChildrenTime:
    """Counts all descendants, alive or not, such as the simulators that a worker starts."""

    def __init__(self) -> None:
        self._alive: list[psutil.Process] = []
        self._looked_s = 0.0

    def used_ns(self) -> int:
        if not _has_children():
            self._alive = []
        elif not self._alive or time.monotonic() > self._looked_s + _LOOK_AGAIN_S:
            self._alive, self._looked_s = psutil.Process().children(True), time.monotonic()
        ended = os.times()
        used_s = ended.children_user + ended.children_system
        for child in self._alive:
            with contextlib.suppress(psutil.Error):
                times = child.cpu_times()
                used_s += times.user + times.system + times.children_user + times.children_system
        return round(used_s * 1e9)


def _has_children() -> bool:
    try:
        if hasattr(os, "waitid"):
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def idle_ns() -> int:
    """Summed over the cores that this process may run on."""
    cores = psutil.cpu_times(percpu=True)
    if hasattr(os, "sched_getaffinity"):
        cores = [cores[index] for index in os.sched_getaffinity(0) if index < len(cores)]
    return round(sum(core.idle + getattr(core, "iowait", 0) for core in cores) * 1e9)


def waited_for_a_core_ns() -> int:
    """How long the main thread has been ready to run without running. 0 where that is unknown."""
    try:
        with open("/proc/self/schedstat", "rb") as file:
            return int(file.read().split()[1])
    except OSError:
        return 0
