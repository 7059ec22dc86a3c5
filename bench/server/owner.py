"""The owner's side of a server's processes: start them, call the agent, and end them.

It starts no thread and handles no signal. The supervisor is a new interpreter, so it inherits no
CUDA context, and does not import the owner's script.
"""

import contextlib
import multiprocessing.util
import os
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from typing import Any

from bench.errors import BadInput, BenchError, RunFailed, ServerClosed
from bench.host.process import interpreter_command
from bench.host.waiting import readable
from bench.plan.as_arguments import reworded
from bench.processes.channel import Channel
from bench.processes.control import Caller, Method
from bench.processes.failure import to_error
from bench.processes.messages import Exit, Failure, StartServer
from bench.server.agent import AGENT, Ready, ServerAgent

_ENDING_S = 90  # longer than the supervisor waits for the agent
_running: set["Owner"] = set()


class Owner:
    def __init__(self, start: StartServer) -> None:
        self._pid, self._lock, self._scratch = os.getpid(), threading.RLock(), start.scratch
        self._is_serving = self._is_closed = self._was_interrupted = False
        self._error: BenchError | None = None
        (ours, theirs), (calls, their_calls) = socket.socketpair(), socket.socketpair()
        self._channel, self._agent = Channel(ours, None), Caller(AGENT, Channel(calls, None))
        self.weights_fd = os.memfd_create("actorbench weights")
        fds = [theirs.fileno(), their_calls.fileno(), self.weights_fd]
        with theirs, their_calls:
            # In a group of its own, it gets no Ctrl-C or notebook's interrupt meant for the owner.
            self._supervisor = subprocess.Popen(
                interpreter_command("bench.server.supervisor:main", self._pid, *fds),
                stdin=subprocess.DEVNULL,
                pass_fds=fds,
                process_group=0,
            )
        _running.add(self)
        # At exit, this runs after multiprocessing has waited for the workers, and atexit before.
        self._at_exit = multiprocessing.util.Finalize(None, self.end, exitpriority=-100)
        self._channel.send(start)

    def serve(self, *configuration: Any) -> Ready:
        """Takes the arguments of `ServerAgent.configure`."""
        try:
            ready: Ready = self.call(ServerAgent.configure, *configuration)
            self._agent.call(ServerAgent.serve)
        except BaseException:
            self.end()
            raise
        self._is_serving = True
        return ready

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within it, the agent is at work on no other call."""
        if os.getpid() != self._pid:
            raise BadInput("only the process that started a server can call its update or stats")
        with self._lock:
            if self._error:
                raise RunFailed(str(self._error))
            if self._is_closed:
                raise ServerClosed("the server is closed")
            if self._was_interrupted:
                self.call(ServerAgent.await_updates)
            yield

    def call(self, method: Method, *args: Any) -> Any:
        """The supervisor bounds this wait: it speaks only of a failure, and a hang is one.

        Keep a later call's arguments small, so that Ctrl-C cannot leave half of it sent.
        """
        self._was_interrupted = True
        answer, channels = self._agent.call(method, *args), [self._channel, self._agent.channel]
        while not answer.done() and self._channel not in readable(channels, -1):
            self._agent.receive()
        if answer.done() and not answer.exception():
            self._was_interrupted = False
            return answer.result()
        self._error = self._await_cause()
        raise RunFailed(str(self._error)) if self._is_serving else self._error

    def end(self) -> None:
        if os.getpid() != self._pid:
            return
        self._is_closed = True
        if self._supervisor.poll() is None:
            self._channel.send(Exit(0, ""))
            try:
                self._supervisor.wait(_ENDING_S)
            except subprocess.TimeoutExpired:
                self._supervisor.kill()
                self._supervisor.wait()
        shutil.rmtree(self._scratch, ignore_errors=True)  # if the supervisor was killed
        self._at_exit.cancel()
        with self._lock:
            self.close_files()

    def close_files(self) -> None:
        if self in _running:
            _running.remove(self)
            self._channel.sock.close()
            self._agent.channel.sock.close()
            os.close(self.weights_fd)

    def _await_cause(self) -> BenchError:
        while self._channel.is_open:
            for message in self._channel.read():
                if isinstance(message, Failure):
                    return reworded(to_error(message, "" if self._is_serving else "at start-up"))
        if self._is_closed:
            raise ServerClosed("the server is closed")
        code = self._supervisor.wait()
        cause = f"signal {-code}" if code < 0 else f"exit code {code}"
        return RunFailed(f"the server's supervisor ended ({cause}), and so did its agent")


def _after_fork() -> None:
    """A worker that outlives the owner must keep neither the server nor its memory."""
    for owner in list(_running):
        owner.close_files()


os.register_at_fork(after_in_child=_after_fork)
