"""A fork server forks a fresh process for each member that it is asked for, and watches them."""

import contextlib
import gc
import os
import secrets
import shutil
import signal
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench.host import process
from bench.host.waiting import readable
from bench.processes import deprecation
from bench.processes.channel import SILENCE_S, Channel
from bench.processes.failure import from_status
from bench.processes.fork_server import ending, inspection
from bench.processes.fork_server.digests import Digests
from bench.processes.messages import (
    AnySpec,
    Blame,
    Digest,
    Digested,
    EndGroup,
    Exit,
    Failure,
    GroupEnded,
    Hello,
    Inspect,
    Inspected,
    Message,
    Signalled,
    Start,
)

_TURN_S = 0.2
_LONGEST_STOP_S = 3  # a profiler or debugger may stop a process briefly


@dataclass
class _Child:
    spec: AnySpec
    pid: int
    channel: Channel
    stopped_s: float | None = None
    has_failed: bool = False


class ForkServer:
    """With `needs_beats`, a supervisor that falls silent counts as lost.

    A local launch does without, so that it survives Ctrl-Z.
    """

    def __init__(self, supervisor: Channel, needs_beats: bool) -> None:
        self._supervisor, self._needs_beats = supervisor, needs_beats
        self._children: list[_Child] = []
        self._digests = Digests(supervisor.beat)
        # The first member that needs this folder makes it.
        self._scratch = Path(tempfile.gettempdir(), f"actorbench-{secrets.token_hex(8)}")
        self._torch_problem = inspection.import_torch()
        self._rpc_problem = inspection.import_rpc()
        gc.freeze()  # or each member's collector would copy the pages that it shares

    def serve(self, rank: int = 0, token: str = "") -> Exit | None:
        """Returns the supervisor's last message, or None if it was lost."""
        supervisor = self._supervisor
        supervisor.send(Hello(socket.gethostname(), rank, token))
        supervisor.heard_s = time.monotonic()
        with process.noting_signals() as signals:
            try:
                while True:
                    channels = [c.channel for c in self._children if c.channel.is_open]
                    ready = readable([supervisor, *channels], _TURN_S)
                    for message in supervisor.read() if supervisor in ready else []:
                        if isinstance(message, Exit):
                            return message
                        self._obey(message)
                    # After a long task of ours, its beats are only unread.
                    is_silent = supervisor not in ready and supervisor.silent_s() > SILENCE_S
                    if (self._needs_beats and is_silent) or not supervisor.is_open:
                        return None
                    if signals:
                        supervisor.send(Signalled(signals[0]))
                        return Exit(0, "")
                    for child in self._children:
                        self._watch(child, child.channel in ready)
                    supervisor.beat()
            finally:
                self._end_children()
                shutil.rmtree(self._scratch, ignore_errors=True)

    def _obey(self, message: Message) -> None:
        if isinstance(message, Inspect):
            host = inspection.inspect_host(
                message, self._torch_problem, self._rpc_problem, self._supervisor.beat
            )
            self._supervisor.send(Inspected(host))
            deprecation.pass_on(self._supervisor)
        elif isinstance(message, Digest):
            self._supervisor.send(Digested(self._digests.of(message.paths)))
        elif isinstance(message, Start):
            self._start(message.spec)
        elif isinstance(message, EndGroup):
            if message.went_well:
                channels = {child.spec.name: child.channel for child in self._children}
                ending.let_tidy_up(channels, self._supervisor)
                ending.terminate([child.pid for child in self._children], self._supervisor.beat)
            self._end_children()
            self._supervisor.send(GroupEnded())

    def _start(self, spec: AnySpec) -> None:
        from bench.processes.member.main import run_member

        try:
            ours, theirs = socket.socketpair()
            pid = os.fork()
        except OSError as error:
            failure = Failure(Blame.CAUSE, f"{spec.name} could not start", str(error.strerror))
            self._supervisor.send(failure)
            return
        if pid == 0:
            try:
                ours.close()
                self._supervisor.sock.close()
                for sibling in self._children:
                    sibling.channel.sock.close()
                run_member(spec, Channel(theirs), self._scratch)
            finally:
                os._exit(1)
        theirs.close()
        self._children.append(_Child(spec, pid, Channel(ours)))

    def _watch(self, child: _Child, has_message: bool) -> None:
        if has_message:
            for message in child.channel.read():
                child.has_failed |= isinstance(message, Failure)
                self._supervisor.send(message)
            if child.channel.is_open:
                return
        if not child.has_failed and (failure := self._examine(child)):
            child.has_failed = True
            self._supervisor.send(failure)

    def _examine(self, child: _Child) -> Failure | None:
        name, timeout_s = child.spec.name, child.spec.timeout_s
        if child.channel.is_open and readable([child.channel], 0):
            return None  # it may have sent its own account of the failure, so read that first
        pid, status = os.waitpid(child.pid, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
        if pid and (os.WIFEXITED(status) or os.WIFSIGNALED(status)):
            return from_status(name, status)
        if pid:
            child.stopped_s = time.monotonic() if os.WIFSTOPPED(status) else None
        if child.stopped_s is not None:
            is_long = time.monotonic() - child.stopped_s > min(_LONGEST_STOP_S, timeout_s)
            return Failure(Blame.CAUSE, f"{name} was stopped by a signal") if is_long else None
        if child.channel.silent_s() > timeout_s + 1:
            text = f"{name} hung for {timeout_s:g} s in code that holds Python's lock"
            return Failure(Blame.HANG, text, "if it is only slow, raise --timeout_s")
        return None

    def _end_children(self) -> None:
        for child in self._children:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        for child in self._children:
            with contextlib.suppress(OSError):
                if not os.waitpid(child.pid, os.WNOHANG)[0]:
                    os.kill(child.pid, signal.SIGKILL)  # it may not lead its own group yet
                    process.wait_for(child.pid, self._supervisor.beat)
            child.channel.sock.close()
        self._children = []


def main(fd: int, needs_beats: bool) -> None:
    """The fork server that a supervisor starts beside itself."""
    inspection.prepare_environment()
    process.set_name("fork_server")
    ForkServer(Channel(socket.socket(fileno=fd)), needs_beats).serve()
    os._exit(0)  # unloading torch takes half a second
