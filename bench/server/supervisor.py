"""The process between a server's owner and its agent. It imports no torch.

It ends the agent when the owner closes the server or dies. If the agent ends first, it stays, and
tells the cause to the owner and to every client that asks.
"""

import contextlib
import os
import shutil
import signal
import socket
import threading
import time
from dataclasses import replace
from multiprocessing.connection import Connection

from bench.errors import BadInput
from bench.host import network, process
from bench.host.probes import ClockServer
from bench.host.waiting import HasDescriptor, readable
from bench.plan.as_arguments import reworded
from bench.processes import failure
from bench.processes.channel import SILENCE_S, Channel
from bench.processes.messages import Blame, Failure
from bench.server.agent_process import AgentProcess, Inherited
from bench.server.messages import AGENT, Launch
from bench.wire.handshake import Acceptor, Listener

_TURN_S = 0.1
_GRACE_S = 4  # for the agent to hand over its last stamps
# For waiting clients to notice a failure and ask, even if the owner closes at once.
_TELLING_S = 0.6


def main(owner_pid: int, lifeline_fd: int, owner_fd: int, weights_fd: int) -> None:
    process.set_name("supervisor")
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # the owner may ignore it
    for fd in (lifeline_fd, owner_fd, weights_fd):
        os.set_inheritable(fd, False)
    lifeline = Connection(lifeline_fd)
    with contextlib.suppress(EOFError, ConnectionError):
        launch: Launch = lifeline.recv()
        try:
            listener = _listener(launch)
        except BadInput as error:
            lifeline.send(failure.from_exception("the server", error))
        else:
            _Supervisor(launch, listener, owner_pid, lifeline).run(Connection(owner_fd), weights_fd)
    os._exit(0)


def _listener(launch: Launch) -> Listener:
    if launch.plan.engine.server.transport == "shm":
        return Listener.on_this_host()
    try:
        return Listener.on_port(launch.host, launch.port)
    except (OSError, UnicodeError) as error:
        own = ", ".join(address for _, address in network.interfaces())
        where = f"{launch.host}:{launch.port}" if launch.port else launch.host
        raise BadInput(f"cannot listen on {where}: {error}; this host has {own}") from None


class _Supervisor:
    def __init__(
        self, launch: Launch, listener: Listener, owner_pid: int, lifeline: Connection
    ) -> None:
        self._launch, self._listener = launch, listener
        self._owner_pid, self._lifeline = owner_pid, lifeline

    def run(self, owner: Connection, weights_fd: int) -> None:
        self._start_agent(owner, weights_fd)
        with process.noting_signals() as self._signals:
            try:
                if found := self._watch_agent():
                    threading.Thread(target=self._refuse, args=(found,), daemon=True).start()
                    self._lifeline.send(found)
            finally:
                self._end_agent()
                shutil.rmtree(self._launch.scratch, ignore_errors=True)
            if found:
                time.sleep(_TELLING_S)
            while not self._is_dismissed(_TURN_S):
                pass

    def _start_agent(self, owner: Connection, weights_fd: int) -> None:
        launch, clock = self._launch, None
        if launch.record and not network.is_loopback(launch.host):
            clock = ClockServer(launch.host)
            launch = replace(launch, record=replace(launch.record, clock_port=clock.address[1]))
        ours, theirs = socket.socketpair()
        self._pid = os.fork()
        if not self._pid:
            for unused in (ours, self._lifeline):
                unused.close()
            if clock:
                clock.close_sockets()
            own = Inherited(self._listener, owner, weights_fd, Channel(theirs))
            AgentProcess(launch, own).run()
        os.setpgid(self._pid, self._pid)
        for unused in (theirs, owner):
            unused.close()
        os.close(weights_fd)
        self._agent = Channel(ours)

    def _watch_agent(self) -> Failure | None:
        """None if the owner is done with it."""
        # Counted in turns, so that no time passes while a scheduler has suspended all of us.
        limit_s, silent_s = max(self._launch.plan.timeout_s + 1, SILENCE_S), 0.0
        while not self._is_dismissed(0):
            silent_s += _TURN_S
            status = self._status()  # first, so that its last words are read below
            if self._agent.is_open:
                watched: list[HasDescriptor] = [self._lifeline, self._agent]
                readable(watched, _TURN_S)
            else:
                time.sleep(_TURN_S)
            while self._agent.is_open and readable([self._agent], 0):
                silent_s = 0
                for message in self._agent.read():
                    if isinstance(message, Failure):
                        return message
            if status is not None:
                return failure.from_status(AGENT, status)
            if silent_s > limit_s:
                text = f"{AGENT} gave no sign of life for {limit_s:g} s"
                return Failure(Blame.HANG, text, "it is stopped, or stuck holding Python's lock")
        return None

    def _status(self) -> int | None:
        """The agent's, if it has ended. It is not reaped, so its group's id stays ours."""
        ended = os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if not ended:
            return None
        return ended.si_status << 8 if ended.si_code == os.CLD_EXITED else ended.si_status

    def _is_dismissed(self, wait_s: float) -> bool:
        # A process that the owner's C code forked may keep the lifeline open after the owner dies.
        is_cut = bool(readable([self._lifeline], wait_s))
        return is_cut or os.getppid() != self._owner_pid or bool(self._signals)

    def _end_agent(self) -> None:
        self._agent.sock.shutdown(socket.SHUT_WR)
        until_s = time.monotonic() + _GRACE_S
        while self._status() is None and time.monotonic() < until_s:
            time.sleep(0.002)
        os.killpg(self._pid, signal.SIGKILL)
        process.wait_for(self._pid, lambda: None)

    def _refuse(self, found: Failure) -> None:
        admission = Acceptor(self._listener, self._launch.plan.engine.clients)
        admission.refusal = str(reworded(failure.to_error(found, "")))
        while True:
            admission.accept_next(None)
