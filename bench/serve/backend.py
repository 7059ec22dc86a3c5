"""The `bench.Server` behind the web front."""

import contextlib
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

from msgspec import structs

from bench.client.connect import WireInfo
from bench.client.connection import Connection
from bench.client.greeting import DEFAULT_MODEL, unseal
from bench.engine.staging import WeightFacts
from bench.engine.stats import Totals
from bench.errors import BadInput
from bench.host import network
from bench.host.streams import say_on_stderr
from bench.plan.server import plan_server
from bench.server import objects
from bench.server.dispatcher import Dispatcher
from bench.server.server import Server
from bench.version import VERSION


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The flags of `serve` that are no settings."""

    host: str
    port: int
    name: str
    wire_port: int = 0
    watch: str | None = None
    record: str | None = None
    record_mb: float = 256

    @property
    def is_on_loopback(self) -> bool:
        try:
            return network.is_loopback(socket.gethostbyname(self.host))
        except (OSError, UnicodeError) as error:
            raise BadInput(f"--address {self.host}: {error}") from None


class Backend(Server):
    """Its messages name flags, not arguments. Half of its slots are for the web's requests."""

    def __init__(self, settings: Mapping[str, str], options: ServeOptions) -> None:
        described = objects.describe(None, None)
        is_tcp = bool(options.wire_port) or not options.is_on_loopback
        plan = plan_server(settings, described, is_tcp and settings.get("transport") != "shm", True)
        self.web_slots, self._name = plan.engine.clients, options.name
        plan = replace(plan, engine=structs.replace(plan.engine, clients=2 * self.web_slots))
        packed = objects.pack(None, None, plan.engine.model.model, described)
        self._start(
            plan, packed, options.host, options.wire_port, options.record, options.record_mb
        )
        self.engine, self.timeout_s = plan.engine, plan.timeout_s
        self.description = unseal(self._first_description, self._info.key)

    def take_web_slots(self) -> list[Connection]:
        """All of them now, so that the clients of `bench.connect` cannot take them."""
        slots = [
            self._info.connection(DEFAULT_MODEL, self._first_description)
            for _ in range(self.web_slots)
        ]
        for slot in slots:
            slot.join()
        return slots

    def wire_info(self) -> WireInfo:
        info, (where, token) = self._info, self._info.addresses[0]
        return WireInfo(
            version=VERSION,
            name=self._name,
            where=where if isinstance(where, str) else where[1],
            token=token,
            key=info.key,
            host_id=info.host_id,
            timeout_s=info.timeout_s,
            is_recorded=info.is_recorded,
        )

    def totals(self) -> Totals:
        with self._connected() as call:
            totals: Totals = call(Dispatcher.totals, DEFAULT_MODEL)
            return totals

    def weight_facts(self) -> WeightFacts:
        with self._connected() as call:
            facts: WeightFacts = call(Dispatcher.facts, DEFAULT_MODEL).weights
            return facts

    def _wording(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def _warn(self, texts: tuple[str, ...]) -> None:
        for text in texts:
            say_on_stderr(f"warning: {text}")
