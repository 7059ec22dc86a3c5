"""The owner's side of a server's processes: start them, ask the agent, and end them.

It starts no thread and handles no signal. The supervisor is a new interpreter, so it inherits no
CUDA context, and does not import the owner's script.
"""

import contextlib
import multiprocessing.util
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from multiprocessing import Pipe
from typing import Any

from bench.errors import BadInput, BenchError, RunFailed, ServerClosed
from bench.host.waiting import readable
from bench.plan.as_arguments import reworded
from bench.plan.server import ServerPlan
from bench.processes.failure import to_error
from bench.server.messages import Launch, Question, Ready, RecordingSettings
from bench.server.objects import Packed

# It gets the owner's import path, on which the model's classes are found.
_START = (
    "import sys; sys.path[:] = sys.argv[5:]; from bench.server.supervisor import main; "
    "main(*map(int, sys.argv[1:5]))"
)
_ENDING_S = 90  # longer than the supervisor waits for the agent and the recording
_running: set["Processes"] = set()


class Processes:
    def __init__(
        self, plan: ServerPlan, host: str, port: int, record: RecordingSettings | None
    ) -> None:
        scratch = os.path.join(tempfile.gettempdir(), f"actorbench-{secrets.token_hex(8)}")
        self._launch = Launch(plan, host, port, record, scratch)
        self._pid, self._lock = os.getpid(), threading.RLock()
        self._asked = self._answered = 0
        self._is_serving = self._is_closed = False
        self._error: BenchError | None = None

    def start(self, model: Packed) -> Ready:
        (self._lifeline, their_lifeline), (self._agent, their_agent) = Pipe(), Pipe()
        self.weights_fd = os.memfd_create("actorbench weights")
        fds = [their_lifeline.fileno(), their_agent.fileno(), self.weights_fd]
        package_root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        words = [self._pid, *fds, *sys.path, package_root]
        with their_lifeline, their_agent:
            # In a group of its own, it gets no Ctrl-C or notebook's interrupt meant for the owner.
            self._supervisor = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, *map(str, words)],
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                process_group=0,
            )
        _running.add(self)
        # At exit, this runs after multiprocessing has waited for the workers, and atexit before.
        self._at_exit = multiprocessing.util.Finalize(None, self.end, exitpriority=-100)
        try:
            with self._explaining():
                self._lifeline.send(self._launch)
                self._agent.send(model)
                ready: Ready = self._receive()
        except BaseException:
            self.end()
            raise
        self._is_serving = True
        return ready

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within it, the agent is at work on no other question."""
        if os.getpid() != self._pid:
            raise BadInput("only the process that started a server can call its update or stats")
        with self._lock:
            if self._error:
                raise RunFailed(str(self._error))
            if self._is_closed:
                raise ServerClosed("the server is closed")
            if self._answered < self._asked:  # Ctrl-C cut the last one short
                self.ask("stats")
            yield

    def ask(self, question: Question, extras: dict[str, Any] | None = None) -> Any:
        self._asked += 1
        with self._explaining():
            self._agent.send((self._asked, question, extras))
            while self._answered < self._asked:
                self._answered, answer = self._receive()
        return answer

    def end(self) -> None:
        if os.getpid() != self._pid:
            return
        self._is_closed = True
        if self._supervisor.poll() is None:
            with contextlib.suppress(OSError):
                self._lifeline.send(None)
            try:
                self._supervisor.wait(_ENDING_S)
            except subprocess.TimeoutExpired:
                self._supervisor.kill()
                self._supervisor.wait()
        shutil.rmtree(self._launch.scratch, ignore_errors=True)  # if the supervisor was killed
        self._at_exit.cancel()
        with self._lock:
            self.close_files()

    def close_files(self) -> None:
        if self in _running:
            _running.remove(self)
            self._lifeline.close()
            self._agent.close()
            os.close(self.weights_fd)

    def _receive(self) -> Any:
        """The supervisor bounds this wait: it speaks only of a failure, and a hang is one."""
        if self._lifeline in readable([self._lifeline, self._agent], -1):
            raise EOFError
        return self._agent.recv()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        """Raises the cause, if the agent turns out to be gone."""
        try:
            yield
            return
        except (EOFError, ConnectionError):
            pass
        try:
            failure = self._lifeline.recv()
            self._error = reworded(to_error(failure, "" if self._is_serving else "at start-up"))
        except (EOFError, ConnectionError):
            if self._is_closed:
                raise ServerClosed("the server is closed") from None
            code = self._supervisor.wait()
            cause = f"signal {-code}" if code < 0 else f"exit code {code}"
            self._error = RunFailed(
                f"the server's supervisor ended ({cause}), and so did its agent"
            )
        raise RunFailed(str(self._error)) if self._is_serving else self._error


def _after_fork() -> None:
    """A worker that outlives the owner must keep neither the server nor its memory."""
    for processes in list(_running):
        processes.close_files()


os.register_at_fork(after_in_child=_after_fork)
