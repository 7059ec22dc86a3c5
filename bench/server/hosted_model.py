"""One model inside a server's agent: how it is loaded, updated and given clients."""

import logging
from collections.abc import Callable

import torch

from bench.client.description import Description
from bench.engine import device_setup
from bench.engine.activity import SetUp
from bench.engine.engine import Engine
from bench.engine.frozen_weights import check_updates_arrive
from bench.engine.pace import Sender
from bench.engine.weights import Swap, weights_of
from bench.errors import MODELS_FAILURES, BadInput, Declined, RunFailed, blaming_memory_on
from bench.host.clock import Clock
from bench.host.tracebacks import users_traceback
from bench.plan.engine import EngineSpec
from bench.server import objects
from bench.server.calls import ModelFacts, Updating
from bench.server.objects import Packed
from bench.wire.shm_server import ShmServer, ShmWaiter
from bench.wire.socket_server import SocketServer
from bench.wire.tcp_server import TcpServer, TcpWaiter

_KEEPS_SERVING = "The old weights go on serving"


class HostedModel:
    """Made and changed by the loop's thread, between batches."""

    def __init__(self, spec: EngineSpec, packed: Packed, clock: Clock, set_up: SetUp) -> None:
        with torch.inference_mode(False):
            set_up.begin("setting up")
            with blaming_memory_on("loading the model", "use a smaller model, or free some memory"):
                given = objects.unpack(packed, device_setup.select(spec))
            self.opened = device_setup.open_device(spec, clock, set_up, given, is_strict=True)
        self.weights = weights_of(self.opened.model)
        if not self.weights.facts.fixed_because:
            check_updates_arrive(self.opened, spec, set_up)
        self._slots = device_setup.slots_of(spec, self.opened.device.signature)
        self._has_compared = False
        self._workers_normalise = (spec.model_args or {}).get("vecnormalize") is False

    def start(
        self,
        engine: Engine,
        waiter: ShmWaiter | TcpWaiter,
        number: int,
        name: str,
        on_left: Callable[[int], None],
    ) -> ModelFacts:
        """`on_left` gets the number of each connection that has ended."""
        opened, model = self.opened, self.opened.model
        description = Description(self._slots, opened.device.signature, model.adapter).pickled()
        self.end: SocketServer = (
            ShmServer(waiter, self._slots)
            if isinstance(waiter, ShmWaiter)
            else TcpServer(waiter, self._slots)
        )

        def free(slot: int) -> None:
            connection = self.connection_of(slot)
            del self.senders[slot]
            self.end.vacate(slot)
            on_left(connection)

        self.lane = engine.add_model(
            number, name, opened.device, self.end, opened.batch_limit, free
        )
        self.senders: dict[int, Sender] = {}  # by slot
        return ModelFacts(
            number=number,
            description=description,
            capacity=self._slots.observers,
            weights=self.weights.facts,
            workers_normalise=self._workers_normalise,
            warnings=tuple(remark.text for remark in model.remarks),
        )

    def connection_of(self, slot: int) -> int:
        return int(self.end.table.rows[slot, 0])

    def update(self, swap: Swap, how: Updating) -> None:
        """Raises `Declined` with the old weights in place, if the new ones fail on the example."""
        is_watched = swap.is_other and how == "test and serve" and not self._has_compared
        before = self.lane.example.exact_answer() if is_watched else None
        if how == "tested elsewhere":
            swap.load()
        else:
            self._try(swap, how)
        if before:
            self._warn_if_unchanged(before)
        if how != "test only":
            swap.keep()
            self.lane.version = self.end.version = self.lane.version + 1

    def _warn_if_unchanged(self, before: bytes) -> None:
        self._has_compared = True
        if self.lane.example.exact_answer() == before:
            logging.getLogger("actorbench").warning(
                f"actorbench server: new weights left the answer of the model {self.lane.name!r} "
                "exactly as it was. A jitted function keeps what it first read from `self`, so "
                "pass the weights to it as an argument."
            )

    def _try(self, swap: Swap, how: Updating) -> None:
        example, problem = self.lane.example, None
        try:
            swap.load()
            if example.has_new_nan():
                problem = f"the model's answer to its example has NaN or infinity. {_KEEPS_SERVING}"
        except MODELS_FAILURES as error:
            problem = f"the model fails. {_KEEPS_SERVING}.\n{users_traceback(error)}"
        if problem or how == "test only":
            swap.undo()
            example.check()
            if example.has_new_nan():
                raise RunFailed("new weights gave NaN, and the old ones could not be put back")
        if problem:
            raise Declined(BadInput(f"with these weights, {problem}"))
