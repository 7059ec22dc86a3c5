"""A fork server forks a fresh process for each member that the supervisor asks for."""

import socket
import time
from pathlib import Path

from bench.host import process
from bench.host.waiting import readable
from bench.processes.channel import SILENCE_S, Channel
from bench.processes.children import EXIT_S, Children
from bench.processes.fork_server import inspection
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
    Notice,
    Signalled,
    Start,
)
from bench.processes.watchdog import Watchdog

_TURN_S = 0.2
_LONGEST_STOP_S = 3  # a profiler or debugger may stop a process briefly


class ForkServer:
    """With `needs_beats`, a supervisor that falls silent counts as lost.

    A local launch does without, so that it survives Ctrl-Z.
    """

    def __init__(self, supervisor: Channel, needs_beats: bool) -> None:
        self._supervisor, self._needs_beats = supervisor, needs_beats
        self._scratch = Path(process.scratch_path())
        self._children = Children(self._scratch, supervisor.beat, _LONGEST_STOP_S)
        self._digests = Digests(supervisor.beat)
        with process.importing_for_good():  # or each member would copy the pages that it shares
            self._torch_problem = inspection.import_torch()
            self._rpc_problem = inspection.import_rpc()

    def serve(self) -> Exit | None:
        """Returns the supervisor's last message, or None if it was lost."""
        supervisor = self._supervisor
        supervisor.send(Hello(socket.gethostname()))
        supervisor.heard_s = time.monotonic()
        with process.noting_signals() as signals:
            try:
                while True:
                    ready = readable([supervisor, *self._children.channels()], _TURN_S)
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
                    for message in self._children.watch(ready):
                        supervisor.send(message)
                    supervisor.beat()
            finally:
                self._children.close()

    def _obey(self, message: Message) -> None:
        supervisor = self._supervisor
        if isinstance(message, Inspect):
            problems = self._torch_problem, self._rpc_problem
            supervisor.send(Inspected(inspection.inspect_host(message, *problems, supervisor.beat)))
        elif isinstance(message, Digest):
            supervisor.send(Digested(self._digests.of(message.paths)))
        elif isinstance(message, Start):
            self._start(message.spec)
        elif isinstance(message, EndGroup):
            if message.went_well and (late := self._children.let_exit()):
                text = f"the exit handlers of {', '.join(late)} did not finish in {EXIT_S} s"
                supervisor.send(Notice(f"warning: {text}, and were cut short"))
            self._children.kill()
            supervisor.send(GroupEnded())

    def _start(self, spec: AnySpec) -> None:
        from bench.processes.member.main import run_member

        def work(watchdog: Watchdog) -> None:
            self._supervisor.sock.close()
            run_member(spec, watchdog, self._scratch)

        try:
            self._children.start(spec.name, spec.timeout_s, work)
        except OSError as error:
            failure = Failure(Blame.CAUSE, f"{spec.name} could not start", str(error.strerror))
            self._supervisor.send(failure)


def main(fd: int, needs_beats: bool) -> None:
    """The fork server that a supervisor starts beside itself."""
    inspection.prepare_environment()
    process.set_name("fork_server")
    ForkServer(Channel(socket.socket(fileno=fd)), needs_beats).serve()
