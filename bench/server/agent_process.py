"""The life of a server's agent: it serves in its main thread, and answers its owner in another."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from bench.engine.activity import SetUp
from bench.errors import blaming_memory_on
from bench.host import network, process
from bench.host.streams import say_on_stderr
from bench.host.waiting import readable
from bench.plan.as_arguments import with_arguments
from bench.processes import failure
from bench.processes.channel import Channel
from bench.processes.watchdog import Watchdog
from bench.server import objects
from bench.server.messages import AGENT, INSIDE_AGENT, ConnectionInfo, Launch, Ready
from bench.store.server_recording import AgentRecorder
from bench.wire.handshake import Address, Listener

if TYPE_CHECKING:
    from bench.server.agent import ServingAgent

_STAMPS_S = 0.25
_IMPORTING_S = 300


@dataclass(frozen=True)
class Inherited:
    """What the agent gets from the supervisor that forks it."""

    listener: Listener
    owner: Connection
    weights_fd: int
    supervisor: Channel  # for heartbeats and a failure; its end tells the agent to end


class AgentProcess:
    def __init__(self, launch: Launch, inherited: Inherited) -> None:
        self._launch, self._inherited = launch, inherited
        self._agent: ServingAgent | None = None
        self._stamps_lock = threading.RLock()
        self._recorder = AgentRecorder(launch.record) if launch.record else None

    def run(self) -> NoReturn:
        os.setpgid(0, 0)  # so that the supervisor can end whatever the user's code starts
        os.environ[INSIDE_AGENT] = "1"
        process.end_with_parent(signal.SIGKILL)
        process.set_name("agent")
        process.sharpen_timers()
        self._start(self._hand_over_stamps)
        self._guarded(self._serve)

    def _serve(self) -> None:
        launch, inherited = self._launch, self._inherited
        set_up = SetUp(Path(launch.scratch), lambda line: say_on_stderr(with_arguments(line)))
        set_up.begin("importing torch", _IMPORTING_S)
        watchdog = Watchdog(AGENT, launch.plan.timeout_s, inherited.supervisor)
        watchdog.activity = lambda: set_up.activity
        packed = inherited.owner.recv()
        from bench.engine.device_setup import select
        from bench.server.agent import ServingAgent

        with blaming_memory_on("loading the model", "use a smaller model, or free some memory"):
            given = objects.unpack(packed, select(launch.plan.engine))
        del packed  # a second copy of the weights
        set_up.begin("setting up")
        agent = ServingAgent(launch.plan, given, inherited.listener, inherited.weights_fd, set_up)
        self._agent, watchdog.activity = agent, agent.activity
        weights, warnings = agent.weights, tuple(each.text for each in agent.opened.model.remarks)
        info = self._info(agent)
        ready = Ready(
            info,
            weights.entries,
            weights.extras,
            weights.layers,
            weights.fixed_because,
            warnings,
        )
        inherited.owner.send(ready)
        self._start(lambda: self._answer_owner(agent))
        try:
            agent.serve()
        finally:
            agent.hang_up()

    def _info(self, agent: "ServingAgent") -> ConnectionInfo:
        launch, listener = self._launch, self._inherited.listener
        addresses: list[Any] = [listener.address.where]
        if addresses[0][0] == "0.0.0.0":
            outward = [own for _, own in network.interfaces() if not network.is_loopback(own)]
            addresses = [(host, addresses[0][1]) for host in outward or [network.LOOPBACK]]
        return ConnectionInfo(
            addresses=tuple(Address(where, listener.token) for where in addresses),
            host_id=network.host_id(),
            slots=agent.slots,
            signature=agent.opened.device.signature,
            adapter=agent.opened.model.adapter,
            timeout_s=launch.plan.timeout_s,
            record=launch.record,
        )

    def _answer_owner(self, agent: "ServingAgent") -> None:
        owner = self._inherited.owner
        with contextlib.suppress(EOFError, ConnectionError):  # the supervisor will notice
            while True:
                number, question, extras = owner.recv()
                if question == "update":
                    owner.send((number, agent.update(extras)))
                    continue
                with self._stamps_lock:
                    self._send_stamps()
                    stats = agent.stats()
                owner.send((number, stats))

    def _hand_over_stamps(self) -> None:
        while not readable([self._inherited.supervisor], _STAMPS_S):
            self._send_stamps()
        self._send_stamps()
        if self._recorder:
            self._recorder.close()
        os._exit(0)

    def _send_stamps(self) -> None:
        if self._agent:
            with self._stamps_lock:
                stamps = self._agent.take_stamps()
                if self._recorder:
                    self._recorder.add(stamps)

    def _start(self, work: Callable[[], None]) -> None:
        threading.Thread(target=self._guarded, args=(work,), daemon=True).start()

    def _guarded(self, work: Callable[[], None]) -> NoReturn:
        """Afterwards the thread waits for the end, which the supervisor brings about."""
        try:
            work()
        except BaseException as error:
            self._inherited.supervisor.send(failure.from_exception(AGENT, error))
        while True:
            signal.pause()
