"""The process that listens for a server's clients and control calls. It imports no torch.

It watches the agents as a fork server watches a benchmark's members, and ends them when the owner
closes the server or dies. If an agent fails first, this process stays, and tells the cause to
everyone who connects.
"""

import importlib
import os
import select
import socket
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from bench.engine.activity import SetUp
from bench.errors import BadInput
from bench.host import network, process
from bench.host.streams import say_on_stderr
from bench.host.waiting import readable
from bench.plan.as_arguments import reworded, with_arguments
from bench.processes.channel import Channel
from bench.processes.children import Children
from bench.processes.control import Caller, answer_calls, receive_answers
from bench.processes.failure import to_error
from bench.processes.messages import Failure, Message, StartServer
from bench.processes.watchdog import Watchdog
from bench.server.agent import INSIDE_AGENT, ServerAgent
from bench.server.dispatcher import Dispatcher
from bench.wire import handshake
from bench.wire.handshake import Address, Authenticator, Listener

_TURN_S = 0.1
_IMPORTING_S = 300
# For waiting clients to notice a failure and ask, even if the owner closes at once.
_TELLING_S = 0.6


def main(owner_pid: int, owner_fd: int, control_fd: int) -> None:
    process.set_name("supervisor")
    process.raise_file_limit()
    warnings.simplefilter("ignore", ResourceWarning)  # a call's files are closed by dropping them
    for fd in (owner_fd, control_fd):
        os.set_inheritable(fd, False)
    owner, messages = Channel(socket.socket(fileno=owner_fd), None), list[Message]()
    while owner.is_open and not messages:
        messages = owner.read()
    if not (messages and isinstance(start := messages[0], StartServer)):
        return
    control = Listener(socket.socket(fileno=control_fd), start.control_token)
    children = Children(Path(start.scratch), beat=lambda: None, longest_stop_s=start.timeout_s)
    try:
        listener = _listen(start)
    except BadInput as error:
        dispatcher, listening = Dispatcher([], [], start), []
        dispatcher.fail(error)
    else:
        agents = _start_agents(start, children, [owner.sock, control.sock, listener.sock])
        dispatcher = Dispatcher(agents, _addresses_of(listener), start)
        _in_thread(receive_answers, agents)
        listening = [_Listening(listener, dispatcher.greet, start.engine.clients)]
    listening.append(_Listening(control, partial(_answer_control, dispatcher), 0))
    try:
        _supervise(children, listening, dispatcher, owner, owner_pid)
        for each in listening:
            each.authenticator.close()
        children.let_exit()
    finally:
        children.close()


class _Listening:
    """Gives each connection that shows the token a thread, in which `handle` gets it."""

    def __init__(
        self, listener: Listener, handle: Callable[[socket.socket], None], expected: int
    ) -> None:
        epoll = select.epoll()
        self.fileno = epoll.fileno
        self.authenticator = Authenticator(
            listener, lambda sock, wanted: _in_thread(handle, sock), expected, epoll
        )


def _listen(start: StartServer) -> Listener:
    if start.engine.server.transport == "shm":
        return Listener.on_this_host()
    try:
        return Listener.on_port(start.host, start.port)
    except (OSError, UnicodeError) as error:
        own = ", ".join(address for _, address in network.interfaces())
        where = f"{start.host}:{start.port}" if start.port else start.host
        raise BadInput(f"cannot listen on {where}: {error}; this host has {own}") from None


def _addresses_of(listener: Listener) -> list[Address]:
    """On "0.0.0.0", one for each interface that another host might reach."""
    where, token = listener.address
    if isinstance(where, str) or where[0] != "0.0.0.0":
        return [listener.address]
    hosts = [host for _, host in network.interfaces() if not network.is_loopback(host)]
    return [Address((host, where[1]), token) for host in hosts or [network.LOOPBACK]]


def _start_agents(start: StartServer, children: Children, own: list[socket.socket]) -> list[Caller]:
    """`own` are the sockets that no agent may keep open."""
    agents = []
    for index, name in enumerate(start.engine.server.agent_names):
        ours, theirs = socket.socketpair()
        own, title = [*own, ours], f"the server's {name}"
        children.start(title, start.timeout_s, partial(_run_agent, start, index, theirs, own))
        theirs.close()
        agents.append(Caller(title, Channel(ours, None)))
    return agents


def _run_agent(
    start: StartServer,
    index: int,
    calls: socket.socket,
    inherited: list[socket.socket],
    watchdog: Watchdog,
) -> None:
    for sock in inherited:
        sock.close()
    os.environ[INSIDE_AGENT] = "1"
    process.set_name("agent")
    process.share_the_gpu()
    set_up = SetUp(Path(start.scratch), lambda line: say_on_stderr(with_arguments(line)))
    set_up.begin("importing torch", _IMPORTING_S)
    watchdog.activity = lambda: set_up.activity
    with process.importing_for_good():
        importlib.import_module("bench.server.hosted_model")
    agent = ServerAgent(start, index, set_up)
    watchdog.activity = agent.activity
    watchdog.start_thread(partial(answer_calls, Channel(calls, None), agent))
    watchdog.start_thread(partial(agent.watch_until, watchdog.should_exit))
    agent.serve()


def _answer_control(dispatcher: Dispatcher, sock: socket.socket) -> None:
    with sock:
        handshake.welcome(sock, 0)
        answer_calls(Channel(sock, None), dispatcher)


def _supervise(
    children: Children,
    listening: list[_Listening],
    dispatcher: Dispatcher,
    owner: Channel,
    owner_pid: int,
) -> None:
    """Returns when the server is to end."""
    tell_until_s, is_ending = 0.0, False
    with process.noting_signals() as signals:
        while not is_ending or time.monotonic() < tell_until_s:
            watched: list[Any] = [*listening, *children.channels(), *[owner] * (not is_ending)]
            ready = readable(watched, _TURN_S)
            if failures := [each for each in children.watch(ready) if isinstance(each, Failure)]:
                dispatcher.fail(reworded(to_error(failures[0], "")))
                children.close()
                tell_until_s = time.monotonic() + _TELLING_S
            for each in listening:
                each.authenticator.attend_next(0)
            # A process that the owner's C code forked may keep its socket open after it has died.
            is_ending |= owner in ready or os.getppid() != owner_pid or bool(signals)


def _in_thread(work: Callable[..., object], *args: object) -> None:
    threading.Thread(target=work, args=args, daemon=True).start()
