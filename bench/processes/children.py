"""Fork, watch and end processes: the members of a benchmark's group, or a server's agent."""

import atexit
import contextlib
import gc
import os
import shutil
import signal
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from bench.host import process
from bench.host.waiting import readable
from bench.processes.channel import Channel
from bench.processes.failure import from_status
from bench.processes.messages import Blame, EndGroup, Failure, Message
from bench.processes.watchdog import Watchdog

Work = Callable[[Watchdog], object]
EXIT_S = 5  # for exit handlers
_THREADS_S = 1  # of that, for threads that `Stop` has reached to leave their `finally` blocks
_SIGTERM_S = 1
_PAUSE_S = 0.005
_LONGEST_TURN_S = 1  # a longer gap between two looks means that we were suspended too


@dataclass
class _Child:
    name: str
    pid: int
    channel: Channel
    timeout_s: float
    silent_s: float = 0
    stopped_s: float | None = None
    has_failed: bool = False
    has_exited: bool = False


class Children:
    """For a process that `interpreter_command` has started. `beat` is called during long waits.

    A child that a signal has stopped for `longest_stop_s` has failed.
    """

    def __init__(self, scratch: Path, beat: Callable[[], None], longest_stop_s: float) -> None:
        self._scratch, self._beat, self._longest_stop_s = scratch, beat, longest_stop_s
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the user's program may ignore it
        self._children: list[_Child] = []
        self._own_pid, self._looked_s = os.getpid(), time.monotonic()

    def start(self, name: str, timeout_s: float, work: Work) -> None:
        """In the child this ends by raising `SystemExit`, which the caller must let pass."""
        ours, theirs = socket.socketpair()
        if pid := os.fork():
            theirs.close()
            self._children.append(_Child(name, pid, Channel(ours), timeout_s))
            return
        for sock in [ours, *(sibling.channel.sock for sibling in self._children)]:
            sock.close()
        _run_child(name, timeout_s, Channel(theirs), work)

    def channels(self) -> list[Channel]:
        return [child.channel for child in self._children if child.channel.is_open]

    def watch(self, ready: Collection[object]) -> Iterator[Message]:
        """What the children have sent, and a `Failure` for each that died or hangs."""
        before_s, self._looked_s = self._looked_s, time.monotonic()
        turn_s = min(self._looked_s - before_s, _LONGEST_TURN_S)
        for child in self._children:
            child.silent_s += turn_s
            if child.channel in ready:
                child.silent_s = 0
                for message in child.channel.read():
                    child.has_failed |= isinstance(message, Failure)
                    yield message
            # It may have sent its own account of a failure, so that is read first.
            has_more = child.channel.is_open and readable([child.channel], 0)
            if not (child.has_failed or has_more) and (failure := self._examine(child, turn_s)):
                child.has_failed = True
                yield failure

    def let_exit(self) -> list[str]:
        """Have each child run its exit handlers. Returns the names of those that took too long."""
        for child in self._children:
            child.channel.send(EndGroup(went_well=True))
        self._wait(lambda: all(map(_has_exited, self._children)), EXIT_S)
        late = [child for child in self._children if not _has_exited(child)]
        for child in late:
            os.kill(child.pid, signal.SIGKILL)
        # multiprocessing's resource tracker ignores SIGTERM. Once the others are gone, it removes
        # the shared memory and semaphores that they left, and ends.
        if started := _in_groups_of([child.pid for child in self._children]):
            self._signal_groups(signal.SIGTERM)
            self._wait(lambda: not any(map(_is_running, started)), _SIGTERM_S)
        return [child.name for child in late]

    def kill(self) -> None:
        """Also kills whatever the children have started."""
        self._signal_groups(signal.SIGKILL)
        for child in self._children:
            if not _has_exited(child):
                os.kill(child.pid, signal.SIGKILL)  # it may not lead its own group yet
                process.wait_for(child.pid, self._beat)
            child.channel.sock.close()
        self._children = []

    def close(self) -> None:
        if os.getpid() == self._own_pid:
            self.kill()
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _examine(self, child: _Child, turn_s: float) -> Failure | None:
        name, timeout_s = child.name, child.timeout_s
        pid, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            child.has_exited = True
            return from_status(name, status)
        if pid:
            child.stopped_s = 0 if os.WIFSTOPPED(status) else None
        if child.stopped_s is not None:
            child.stopped_s += turn_s
            is_long = child.stopped_s > min(self._longest_stop_s, timeout_s)
            return Failure(Blame.CAUSE, f"{name} was stopped by a signal") if is_long else None
        if child.silent_s > timeout_s + 1:
            text = f"{name} hung for {timeout_s:g} s in code that holds Python's lock"
            return Failure(Blame.HANG, text, "if it is only slow, raise --timeout_s")
        return None

    def _signal_groups(self, signum: int) -> None:
        for child in self._children:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signum)

    def _wait(self, is_done: Callable[[], bool], limit_s: float) -> None:
        until_s = time.monotonic() + limit_s
        while not is_done() and time.monotonic() < until_s:
            self._beat()
            time.sleep(_PAUSE_S)


def _run_child(name: str, timeout_s: float, parent: Channel, work: Work) -> NoReturn:
    # With a process group of its own, the parent can end whatever the user's code starts. A session
    # of its own would be slower: Linux shares the cores between sessions, and RPC's spinning
    # threads cannot yield to a process in another one.
    os.setpgid(0, 0)
    process.end_with_parent(signal.SIGKILL)
    process.sharpen_timers()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
    watchdog = Watchdog(name, timeout_s, parent)
    try:
        process.set_name(name)  # from here on, whatever fails is reported with its cause
        work(watchdog)
        watchdog.activity = lambda: None
        watchdog.should_exit.wait()  # until then, its peers may still be reading from it
    except BaseException as error:
        watchdog.fail_with(error)
    _exit()


def _exit() -> NoReturn:
    """As any program does, but a thread that never ends cannot keep the handlers from running."""

    def before_handlers() -> None:
        signal.alarm(0)
        sys.unraisablehook = sys.__unraisablehook__
        gc.collect()

    atexit.register(before_handlers)
    # Like Ctrl-C, the alarm ends Python's wait for threads. The hook would print a traceback.
    sys.unraisablehook = lambda interruption: None
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.alarm(_THREADS_S)
    sys.exit()


def _has_exited(child: _Child) -> bool:
    child.has_exited = child.has_exited or bool(os.waitpid(child.pid, os.WNOHANG)[0])
    return child.has_exited


def _in_groups_of(leaders: list[int]) -> list[psutil.Process]:
    found = []
    for pid in set(psutil.pids()).difference(leaders):
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) in leaders:
                found.append(psutil.Process(pid))
    return found


def _is_running(started: psutil.Process) -> bool:
    try:
        return started.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
