"""The process between a server's owner and its agent. It imports no torch.

It watches the agent as a fork server watches a benchmark's members, and ends it when the owner
closes the server or dies. If the agent fails first, this process stays, and tells the cause to the
owner and to every client that connects.
"""

import os
import socket
import threading
import time
from functools import partial
from pathlib import Path

from bench.engine.activity import SetUp
from bench.errors import BadInput
from bench.host import network, process
from bench.host.probes import ClockServer
from bench.host.streams import say_on_stderr
from bench.host.waiting import readable
from bench.plan import limits
from bench.plan.as_arguments import reworded, with_arguments
from bench.processes.channel import Channel
from bench.processes.children import Children
from bench.processes.control import answer_calls
from bench.processes.failure import from_exception, to_error
from bench.processes.messages import Failure, Message, StartServer
from bench.processes.watchdog import Watchdog
from bench.server.agent import AGENT, INSIDE_AGENT, ServerAgent
from bench.wire.handshake import Acceptor, Listener

_TURN_S = 0.1
# For waiting clients to notice a failure and ask, even if the owner closes at once.
_TELLING_S = 0.6


def main(owner_pid: int, owner_fd: int, calls_fd: int, weights_fd: int) -> None:
    process.set_name("supervisor")
    for fd in (owner_fd, calls_fd, weights_fd):
        os.set_inheritable(fd, False)
    owner, messages = Channel(socket.socket(fileno=owner_fd), None), list[Message]()
    while owner.is_open and not messages:
        messages = owner.read()
    if not (messages and isinstance(start := messages[0], StartServer)):
        return
    try:
        listener = _listen(start)
    except BadInput as error:
        owner.send(from_exception("the server", error))
        return
    children = Children(Path(start.scratch), beat=lambda: None, longest_stop_s=start.timeout_s)
    # Here, a probe of the clock never waits for the agent's hold on Python's lock.
    clock = ClockServer(start.host) if start.answers_clock_probes else None

    def run_agent(watchdog: Watchdog) -> None:
        owner.sock.close()
        if clock:
            clock.close_sockets()
        os.environ[INSIDE_AGENT] = "1"
        process.set_name("agent")
        set_up = SetUp(Path(start.scratch), lambda line: say_on_stderr(with_arguments(line)))
        clock_port = clock.address[1] if clock else None
        agent = ServerAgent(listener, weights_fd, start.timeout_s, clock_port, set_up)
        watchdog.activity = agent.activity
        calls = Channel(socket.socket(fileno=calls_fd), None)
        watchdog.start_thread(partial(answer_calls, calls, agent))
        watchdog.start_thread(partial(agent.record_until, watchdog.should_exit))
        agent.work()

    children.start(AGENT, start.timeout_s, run_agent)
    os.close(calls_fd)
    os.close(weights_fd)
    try:
        _supervise(children, listener, owner, owner_pid)
    finally:
        children.close()


def _listen(start: StartServer) -> Listener:
    if start.transport == "shm":
        return Listener.on_this_host()
    try:
        return Listener.on_port(start.host, start.port)
    except (OSError, UnicodeError) as error:
        own = ", ".join(address for _, address in network.interfaces())
        where = f"{start.host}:{start.port}" if start.port else start.host
        raise BadInput(f"cannot listen on {where}: {error}; this host has {own}") from None


def _supervise(children: Children, listener: Listener, owner: Channel, owner_pid: int) -> None:
    with process.noting_signals() as signals:
        while True:
            ready = readable([owner, *children.channels()], _TURN_S)
            if failures := [each for each in children.watch(ready) if isinstance(each, Failure)]:
                # The owner reads only during its calls, so a long message may block.
                for tell in (partial(_refuse, listener), owner.send):
                    threading.Thread(target=tell, args=failures[:1], daemon=True).start()
                children.close()
                time.sleep(_TELLING_S)
            # A process that the owner's C code forked may keep its socket open after it has died.
            if owner in ready or os.getppid() != owner_pid or signals:
                children.let_exit()
                return


def _refuse(listener: Listener, failure: Failure) -> None:
    acceptor = Acceptor(listener, limits.SLOTS)
    acceptor.refusal = str(reworded(to_error(failure, "")))
    while True:
        acceptor.accept_next(None)
