"""The owner's side of a server's processes: start them, and end them.

It starts no thread and handles no signal. The supervisor is a new interpreter, so it inherits no
CUDA context, and does not import the owner's script.
"""

import multiprocessing.util
import os
import shutil
import socket
import subprocess

from bench.host.process import interpreter_command
from bench.processes.channel import Channel
from bench.processes.messages import Exit, StartServer

_ENDING_S = 90  # longer than the supervisor waits for the agents
_running: set["Owner"] = set()


class Owner:
    def __init__(self, start: StartServer, control: socket.socket) -> None:
        """`control` is the socket on which the supervisor is to listen. This closes it."""
        self._pid, self._scratch, self._is_closed = os.getpid(), start.scratch, False
        ours, theirs = socket.socketpair()
        self._channel, fds = Channel(ours, None), [theirs.fileno(), control.fileno()]
        with theirs, control:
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

    def unexpected_end(self) -> str | None:
        """Once the supervisor has stopped answering: how it ended, unless it was told to."""
        if self._is_closed or os.getpid() != self._pid:
            return None
        code = self._supervisor.wait(_ENDING_S)
        return f"signal {-code}" if code < 0 else f"exit code {code}"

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
        self.close_socket()

    def close_socket(self) -> None:
        _running.discard(self)
        self._channel.sock.close()


def _after_fork() -> None:
    """A worker that outlives the owner must not keep the server."""
    for owner in list(_running):
        owner.close_socket()


os.register_at_fork(after_in_child=_after_fork)
