"""The supervisor's calls to its agents: it spreads clients over them, and keeps them all alike."""

import concurrent.futures
import contextlib
import itertools
import os
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, ClassVar

import msgspec
from msgspec import structs

from bench.client import greeting
from bench.client.greeting import LENGTH, SEAL_BYTES, Greeting
from bench.engine.stats import Totals, as_stats, as_totals
from bench.errors import BadInput, BenchError, Declined, PeerLost, RunFailed
from bench.host.shared_file import SharedFile
from bench.plan.engine import EngineSpec
from bench.processes.control import Caller, Method
from bench.processes.messages import StartServer
from bench.roles.callee import Callee
from bench.server.agent import ServerAgent
from bench.server.calls import AgentFigures, ModelFacts
from bench.server.objects import Packed
from bench.wire import handshake
from bench.wire.handshake import ANSWER, Address

_GREETING_S = 10
_MOST_NAMED = 10


class Dispatcher(Callee):
    """Each control connection and each new client has a thread, which calls it and may block."""

    INSTANT: ClassVar[set[str]] = {
        "addresses",
        "add",
        "remove",
        "facts",
        "update",
        "stats",
        "totals",
    }

    def __init__(self, agents: list[Caller], addresses: list[Address], start: StartServer) -> None:
        super().__init__()
        self._agents, self._addresses, self._start = agents, addresses, start
        self._models: dict[str, ModelFacts] = {}
        self._numbers = itertools.count()
        self._changing, self._admitting = threading.Lock(), threading.Lock()
        self._failure: BenchError | None = None
        self._has_failed, self._has_served = threading.Event(), False

    def fail(self, error: BenchError) -> None:
        """From now on, every call and every client is told this."""
        self._failure = RunFailed(str(error)) if self._has_served else error
        self._has_failed.set()

    def addresses(self) -> list[Address]:
        self._check_health()
        return self._addresses

    def add(self, name: str, spec: EngineSpec, model: Packed, path: list[str]) -> ModelFacts:
        with self._changing:
            if name in self._models:
                raise Declined(BadInput(f"the server has a model {name!r}; update or remove it"))
            number = next(self._numbers)
            futures = [
                a.call(ServerAgent.add, number, name, spec, model, path) for a in self._agents
            ]
            try:
                added = [self._result(future) for future in futures]
            except Declined:
                loaded = [a for a, each in zip(self._agents, futures) if not each.exception()]
                self._ask(loaded, ServerAgent.remove, number)
                raise
            sealed = greeting.seal(added[0].description, self._start.key)
            self._models[name], self._has_served = (
                structs.replace(added[0], description=sealed),
                True,
            )
            return self._models[name]

    def remove(self, name: str) -> None:
        with self._changing:
            number = self._find(name).number
            with self._admitting:
                del self._models[name]
            time.sleep(self._start.stamps_delay_s)
            self._ask(self._agents, ServerAgent.remove, number)

    def facts(self, name: str) -> ModelFacts:
        return structs.replace(self._find(name), description=b"")

    def update(self, name: str, number: int, file: SharedFile, extras: list[str]) -> int:
        first, *others = self._agents
        with self._changing:
            if self._find(name).number != number:
                raise Declined(BadInput(f"the model {name!r} was replaced during this update"))
            self._ask(others, ServerAgent.update, number, file, extras, "test only")
            (version,) = self._ask(
                [first], ServerAgent.update, number, file, extras, "test and serve"
            )
            self._ask(others, ServerAgent.update, number, file, extras, "tested elsewhere")
            return int(version)

    def stats(self) -> dict[str, Any]:
        agents: list[AgentFigures] = self._ask(self._agents, ServerAgent.figures)
        models = {
            name: as_stats([each.models[name] for each in agents])
            for name in list(self._models)
            if all(name in each.models for each in agents)
        }
        return as_stats([each.whole for each in agents]) | {"models": models}

    def totals(self, name: str) -> Totals:
        self._find(name)
        agents: list[AgentFigures] = self._ask(self._agents, ServerAgent.figures)
        return as_totals([each.models[name] for each in agents])

    def greet(self, sock: socket.socket) -> None:
        """Answer a client that has shown the token."""
        with sock, contextlib.suppress(OSError, msgspec.DecodeError):
            sock.settimeout(_GREETING_S)
            (length,) = LENGTH.unpack(_read(sock, LENGTH.size))
            who = msgspec.msgpack.decode(_read(sock, length), type=Greeting)
            try:
                with contextlib.closing(SharedFile(os.dup(sock.fileno()))) as connection:
                    self._give_slot(sock, connection, who)
            except Declined as declined:
                is_unknown = isinstance(declined.reason, BadInput) and not self._failure
                code = handshake.NO_MODEL if is_unknown else handshake.REFUSED
                handshake.refuse(sock, code, str(declined.reason))

    def _give_slot(self, sock: socket.socket, connection: SharedFile, who: Greeting) -> None:
        for may_wait in (True, False):
            with self._admitting:
                facts = self._find(who.model)
                is_known = who.seal == facts.description[:SEAL_BYTES]
                if is_known and self._admit(facts, connection, who):
                    return
            if not is_known:
                sock.sendall(ANSWER.pack(handshake.DESCRIBED, 0) + facts.description)
                return
            if may_wait:
                self._ask(self._agents, ServerAgent.catch_up)
        handshake.refuse(
            sock,
            handshake.FULL,
            f"the server's {facts.capacity:,} slot(s) for clients are all taken; start it with a "
            "larger observers=, or close() or drop a client that you no longer need",
        )

    def _admit(self, facts: ModelFacts, connection: SharedFile, who: Greeting) -> bool:
        chosen = self._agents[0]
        if len(self._agents) > 1:
            agents: list[AgentFigures] = self._ask(self._agents, ServerAgent.figures)
            if sum(each.models[who.model].clients for each in agents) >= facts.capacity:
                return False
            chosen = self._agents[agents.index(min(agents, key=_load))]
        return bool(self._ask([chosen], ServerAgent.admit, facts.number, connection, who)[0])

    def _find(self, name: str) -> ModelFacts:
        self._check_health()
        if facts := self._models.get(name):
            return facts
        names = list(self._models)
        known = ", ".join(map(repr, names[:_MOST_NAMED])) or "none"
        more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
        raise Declined(BadInput(f"the server has no model {name!r}; it has {known}{more}"))

    def _ask(self, agents: Sequence[Caller], method: Method, *args: Any) -> list[Any]:
        self._check_health()
        futures = [agent.call(method, *args) for agent in agents]
        concurrent.futures.wait(futures)
        return [self._result(future) for future in futures]

    def _result(self, future: Future[Any]) -> Any:
        """These waits end, since the supervisor reports a hang as a failure, or exits."""
        try:
            return future.result()
        except PeerLost:
            self._has_failed.wait()
            self._check_health()
        except BenchError as error:
            raise Declined(error) from None

    def _check_health(self) -> None:
        if self._failure:
            raise Declined(type(self._failure)(str(self._failure)))


def _load(agent: AgentFigures) -> tuple[int, int]:
    """How many requests it holds at a time. A new client is taken to be always asking."""
    return round(agent.whole.requests_inside + agent.new_clients), agent.whole.clients


def _read(sock: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := sock.recv(size - len(data))):
            raise ConnectionResetError
        data += part
    return data
