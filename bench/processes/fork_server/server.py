"""A keeper imports torch once, forks a fresh member for each seat, and watches its members."""

import contextlib
import gc
import os
import select
import signal
import socket
import time
from dataclasses import asdict, dataclass

from bench.host import process
from bench.processes.channel import SILENCE_S, Channel, Message
from bench.processes.failure import Blame, Failure, from_status
from bench.processes.messages import Seat
from bench.processes.supervisor import preflight

_TURN_S = 0.2
_LONGEST_STOP_S = 3  # a profiler or debugger may stop a process briefly


def prepare_environment() -> None:
    """Call before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")


@dataclass
class _Child:
    seat: Seat
    pid: int
    channel: Channel
    stopped_s: float | None = None
    has_failed: bool = False


class Keeper:
    def __init__(self, supervisor: Channel, minds_silence: bool) -> None:
        self._supervisor, self._minds_silence = supervisor, minds_silence
        self._children: list[_Child] = []
        self._problem = preflight.preload()
        gc.freeze()  # or each member's collector would copy the pages that it shares

    def serve(self, **hello: object) -> Message | None:
        """Returns the supervisor's last word, or None if it was lost."""
        supervisor = self._supervisor
        supervisor.send("hello", host=socket.gethostname(), **hello)
        supervisor.heard_s = time.monotonic()
        with process.noting_signals() as signals:
            try:
                while True:
                    channels = [c.channel for c in self._children if c.channel.is_open]
                    ready = select.select([supervisor, *channels], [], [], _TURN_S)[0]
                    for message in supervisor.read() if supervisor in ready else []:
                        if message["kind"] == "exit":
                            return message
                        self._obey(message)
                    is_silent = self._minds_silence and supervisor.silent_s() > SILENCE_S
                    if is_silent or not supervisor.is_open:
                        return None
                    if signals:
                        supervisor.send("signalled", name=signals[0])
                        return {"exit_code": 0}
                    for child in self._children:
                        self._watch(child, child.channel in ready)
                    supervisor.beat()
            finally:
                self._end_children()

    def _obey(self, message: Message) -> None:
        if message["kind"] == "survey":
            files, cwd = message["files"], message["cwd"]
            host = preflight.describe_host(files, cwd, self._problem, self._supervisor.beat)
            self._supervisor.send("surveyed", host=asdict(host))
        elif message["kind"] == "start":
            self._start(Seat(**message["seat"]))
        elif message["kind"] == "end":
            self._end_children()
            self._supervisor.send("ended")

    def _start(self, seat: Seat) -> None:
        from bench.processes.member.main import run_member

        try:
            ours, theirs = socket.socketpair()
            pid = os.fork()
        except OSError as error:
            failure = Failure(Blame.CAUSE, f"{seat.name} could not start", str(error.strerror))
            self._supervisor.send("failed", **asdict(failure))
            return
        if pid == 0:
            try:
                for sock in (
                    ours,
                    self._supervisor.sock,
                    *(c.channel.sock for c in self._children),
                ):
                    sock.close()
                run_member(seat, Channel(theirs))
            finally:
                os._exit(1)
        theirs.close()
        self._children.append(_Child(seat, pid, Channel(ours)))

    def _watch(self, child: _Child, has_message: bool) -> None:
        if has_message:
            for message in child.channel.read():
                child.has_failed |= message["kind"] == "failed"
                self._supervisor.send(**message)
            if child.channel.is_open:
                return
        if not child.has_failed and (failure := self._examine(child)):
            child.has_failed = True
            self._supervisor.send("failed", **asdict(failure))

    def _examine(self, child: _Child) -> Failure | None:
        name, timeout_s = child.seat.name, child.seat.timeout_s
        if child.channel.is_open and select.select([child.channel], [], [], 0)[0]:
            return None  # its own last words come first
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


def main(fd: int, minds_silence: bool) -> None:
    """The keeper that a supervisor starts beside itself."""
    prepare_environment()
    process.set_name("keeper")
    Keeper(Channel(socket.socket(fileno=fd)), minds_silence).serve()
    os._exit(0)  # unloading torch takes half a second
