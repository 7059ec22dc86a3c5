"""After a group that went well, let users' code end well before anything is killed."""

import contextlib
import os
import signal
import time
from collections.abc import Callable

import psutil

from bench.host.waiting import readable
from bench.processes.channel import Channel
from bench.processes.messages import EndGroup, Notice, Tidied

_TIDYING_S = 5
_TERMINATING_S = 1
_TURN_S = 0.005


def let_tidy_up(members: dict[str, Channel], supervisor: Channel) -> None:
    """Have each member run its exit handlers, and name those that take too long."""
    busy = {name: each for name, each in members.items() if each.send(EndGroup(went_well=True))}
    until_s = time.monotonic() + _TIDYING_S
    while busy and time.monotonic() < until_s:
        ready = readable(busy.values(), _TURN_S)
        for name, channel in list(busy.items()):
            if channel in ready and (Tidied() in channel.read() or not channel.is_open):
                del busy[name]
        supervisor.beat()
    if busy:
        text = f"the exit handlers of {', '.join(busy)} did not finish in {_TIDYING_S} s"
        supervisor.send(Notice(f"warning: {text}, and were cut short"))


def terminate(pids: list[int], beat: Callable[[], None]) -> None:
    """Send SIGTERM to the members and all that they started, and wait briefly for the latter.

    multiprocessing's resource tracker ignores it. Once the others are gone, the tracker removes
    the shared memory and semaphores that they left, and ends.
    """
    started = _in_groups_of(pids)
    if not started:
        return
    for pid in pids:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)  # it has had its turn, whatever its handlers make of it
            os.killpg(pid, signal.SIGTERM)
    until_s = time.monotonic() + _TERMINATING_S
    while any(_is_running(each) for each in started) and time.monotonic() < until_s:
        beat()
        time.sleep(_TURN_S)


def _in_groups_of(leaders: list[int]) -> list[psutil.Process]:
    found = []
    for pid in set(psutil.pids()).difference(leaders):
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) in leaders:
                found.append(psutil.Process(pid))
    return found


def _is_running(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
