"""A server's agent: an engine for clients that come and go, which its owner calls.

The owner imports this module too, so torch is imported only inside the agent's process.
"""

import os
import pickle
import threading
from concurrent.futures import Future
from dataclasses import replace
from time import perf_counter_ns
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct

from bench.client.connection import ConnectionInfo
from bench.engine.activity import Activity, SetUp
from bench.engine.staging import Entry
from bench.errors import BadInput, blaming_memory_on
from bench.host import network, process
from bench.plan.engine import EngineSpec
from bench.roles.callee import Callee
from bench.server import objects
from bench.server.objects import Packed
from bench.store.server_recording import AgentRecorder, RecordingSettings
from bench.wire.handshake import Address, Listener
from bench.wire.shm_server import ShmServer
from bench.wire.slots import Slots
from bench.wire.tcp_server import TcpServer

if TYPE_CHECKING:
    from bench.engine.engine import Engine

AGENT = "the server's agent"  # its name in a failure's message
INSIDE_AGENT = "ACTORBENCH_AGENT"  # a variable of the agent's environment
_FILES_OF_ITS_OWN = 200
_STAMPS_S = 0.25
_STOPPING_S = 0.2
_IMPORTING_S = 300


class Ready(Struct, frozen=True, kw_only=True):
    """What the owner learns when the agent can serve."""

    pickled_info: bytes  # a `ConnectionInfo`, which may hold an environment's spaces
    weights: dict[str, Entry]
    extras: dict[str, Entry]  # what an update may change beside them
    layers: dict[str, str]  # the class of each part of a stable-baselines3 policy
    fixed_because: str | None  # why the weights cannot be updated
    warnings: tuple[str, ...]


class ServerAgent(Callee):
    INSTANT: ClassVar[set[str]] = {"update", "await_updates", "stats"}
    LAST_CALL = "serve"

    def __init__(
        self,
        listener: Listener,
        weights_fd: int,
        timeout_s: float,
        clock_port: int | None,
        set_up: SetUp,
    ) -> None:
        super().__init__()
        self._listener, self._weights_fd, self._set_up = listener, weights_fd, set_up
        self._timeout_s, self._clock_port = timeout_s, clock_port
        self._engine: Engine | None = None
        self._has_stopped = threading.Event()
        self._recorder: AgentRecorder | None = None

    def configure(self, spec: EngineSpec, model: Packed, record: RecordingSettings | None) -> Ready:
        set_up, clock = self._set_up, perf_counter_ns
        set_up.begin("importing torch", _IMPORTING_S)
        from bench.engine import device_setup, weights
        from bench.engine.engine import Engine
        from bench.engine.log import BatchLog

        if spec.clients + _FILES_OF_ITS_OWN > (files := process.raise_file_limit()):
            raise BadInput(
                f"{spec.clients:,} clients each need an open file, but the limit is {files:,}; "
                "raise `ulimit -n`, or lower observers or in_flight"
            )
        with blaming_memory_on("loading the model", "use a smaller model, or free some memory"):
            given = objects.unpack(model, device_setup.select(spec))
        set_up.begin("setting up")
        opened = device_setup.open_device(spec, clock, set_up, given, is_strict=True)
        self._weights = updatable = weights.Weights(opened.model, self._weights_fd)
        if not updatable.fixed_because:
            weights.check_updates_arrive(opened, spec, set_up)
        opened.model.generators.seed(spec.sampling_seed)
        signature = opened.device.signature
        slots = device_setup.slots_of(spec, signature)
        self._transport = self._open_transport(spec.server.transport, slots)
        if record:
            record = replace(record, clock_port=self._clock_port)
            self._recorder = AgentRecorder(record)
        self._engine = Engine(
            spec, [opened.device], BatchLog(), self._transport, clock, clients_come_and_go=True
        )
        info = ConnectionInfo(
            addresses=_addresses_of(self._listener),
            host_id=network.host_id(),
            slots=slots,
            signature=signature,
            adapter=opened.model.adapter,
            timeout_s=self._timeout_s,
            record=record,
        )
        return Ready(
            pickled_info=pickle.dumps(info),
            weights=updatable.entries,
            extras=updatable.extras,
            layers=updatable.layers,
            fixed_because=updatable.fixed_because,
            warnings=tuple(remark.text for remark in opened.model.remarks),
        )

    def serve(self) -> None:
        assert self._engine
        try:
            import torch

            process.freeze_objects()
            with torch.inference_mode():
                self._engine.serve()
        finally:
            # A process that uses a GPU may take seconds to end, and clients should not wait for it.
            self._transport.acceptor.close()
            self._has_stopped.set()
            self._finish_recording()

    def update(self, extras: list[str]) -> Future[int]:
        """Load the staged weights, and the staged extras of those names. Gives their version."""
        assert self._engine
        return self._engine.update(lambda: self._weights.load(extras))

    def await_updates(self) -> Future[None]:
        """Done when no earlier update still reads the staged weights."""
        assert self._engine
        return self._engine.between_batches(lambda: None)

    def stats(self) -> dict[str, Any]:
        if not self._engine:
            return {}
        return self._engine.take_stamps(self._recorder.add if self._recorder else lambda _: None)

    def activity(self) -> Activity | None:
        if self._running == "configure":
            return self._set_up.activity
        return self._engine.activity() if self._engine and self._running else None

    def record_until(self, should_exit: threading.Event) -> None:
        """For a thread of its own. Afterwards it stops the engine, or else ends the process."""
        while not should_exit.wait(_STAMPS_S):
            self.stats()  # that empties the log
        if self._engine:
            self._engine.stop()
        if not self._has_stopped.wait(_STOPPING_S):  # it is setting up, or in a long batch
            self._finish_recording()
            os._exit(0)

    def _finish_recording(self) -> None:
        self.stats()
        if self._recorder:
            self._recorder.close()

    def _open_transport(self, transport: str, slots: Slots) -> ShmServer | TcpServer:
        if transport == "tcp":
            return TcpServer(self._listener, slots, perf_counter_ns, self._timeout_s)
        shared = ShmServer(self._listener, slots, perf_counter_ns)
        threading.Thread(target=shared.watch_sockets, daemon=True).start()
        return shared


def _addresses_of(listener: Listener) -> tuple[Address, ...]:
    """On "0.0.0.0", one for each interface that another host might reach."""
    where, token = listener.address
    if isinstance(where, str) or where[0] != "0.0.0.0":
        return (listener.address,)
    hosts = [host for _, host in network.interfaces() if not network.is_loopback(host)]
    return tuple(Address((host, where[1]), token) for host in hosts or [network.LOOPBACK])
