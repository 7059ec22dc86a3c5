"""A server's agent: an engine whose models and clients come and go, as its supervisor says."""

import contextlib
import gc
import itertools
import logging
import os
import socket
import sys
import threading
import time
import weakref
from concurrent.futures import Future
from functools import partial
from time import perf_counter_ns
from typing import TYPE_CHECKING, ClassVar

from msgspec import structs

from bench.client.greeting import Greeting
from bench.engine.activity import Activity, SetUp
from bench.engine.log import BatchLog
from bench.engine.pace import Sender
from bench.errors import MODELS_FAILURES, BadInput, Declined, in_one_line
from bench.host import process
from bench.host.shared_file import SharedFile
from bench.plan.engine import EngineSpec
from bench.processes.messages import StartServer
from bench.roles.callee import Callee
from bench.server.calls import AgentFigures, ModelFacts, Updating
from bench.server.ledger import Ledger
from bench.server.objects import Packed
from bench.wire.shm_server import ShmWaiter
from bench.wire.tcp_server import TcpWaiter

if TYPE_CHECKING:  # the supervisor imports this module too, and must not import torch
    from bench.server.hosted_model import HostedModel

INSIDE_AGENT = "ACTORBENCH_AGENT"  # a variable of the agent's environment
_FILES_OF_ITS_OWN = 200
_STAMPS_S = 0.25
_STOPPING_S = 0.2


class ServerAgent(Callee):
    """Its supervisor makes one change of the models at a time."""

    INSTANT: ClassVar[set[str]] = {"add", "remove", "update", "admit", "catch_up", "figures"}

    def __init__(self, start: StartServer, index: int, set_up: SetUp) -> None:
        from bench.engine.engine import Engine

        super().__init__()
        self._start, self._index, self._set_up = start, index, set_up
        spec, clock, log = start.engine, perf_counter_ns, BatchLog()
        if spec.clients + _FILES_OF_ITS_OWN > (files := process.raise_file_limit()):
            raise BadInput(
                f"{spec.clients:,} clients each need an open file, but the limit is {files:,}; "
                "raise `ulimit -n`, or pass fewer as observers="
            )
        is_tcp = spec.server.transport == "tcp"
        self._waiter = (
            TcpWaiter(clock, start.timeout_s, stamps_arrivals=True) if is_tcp else ShmWaiter(clock)
        )
        self._engine = Engine(spec, self._waiter, log, clock)
        self._ledger = Ledger(log, start.record, clock)
        self._models: dict[int, HostedModel] = {}
        self._senders: weakref.WeakValueDictionary[object, Sender] = weakref.WeakValueDictionary()
        self._is_loading = self._is_ending = False
        self._has_stopped = threading.Event()

    def serve(self) -> None:
        import torch

        try:
            with torch.inference_mode():
                self._engine.serve()
        finally:
            self._is_ending = True
            # A process that uses a GPU may take seconds to end, and clients should not wait for it.
            for model in self._models.values():
                model.end.close()
            self._has_stopped.set()
            self._ledger.close()

    def add(
        self, number: int, name: str, spec: EngineSpec, model: Packed, path: list[str]
    ) -> Future[ModelFacts]:
        """`path` is where the caller imports from."""
        sys.path += [folder for folder in path if folder not in sys.path]
        spec = structs.replace(spec, index=self._index, run_id=str(number))
        return self._engine.between_batches(partial(self._add, number, name, spec, model))

    def remove(self, number: int) -> Future[None]:
        return self._engine.between_batches(partial(self._remove, number))

    def update(
        self, number: int, file: SharedFile, extras: list[str], how: Updating
    ) -> Future[int]:
        """Load the weights in that file, and its extras of those names. Gives their version."""
        model = self._models[number]
        try:
            swap = model.weights.prepare(file.fd, extras)
        except MODELS_FAILURES as error:
            raise Declined(BadInput(f"the weights cannot be read: {in_one_line(error)}")) from None

        def update() -> int:
            start_ns = perf_counter_ns()
            try:
                model.update(swap, how)
            finally:  # testing or refusing them pauses the serving too
                self._ledger.note_update(model.lane.name, model.lane.version, start_ns)
            return model.lane.version

        return self._engine.between_batches(update)

    def admit(self, number: int, connection: SharedFile, greeting: Greeting) -> bool:
        """Give that client a slot, even during a batch. False if none is free."""
        model, sock = self._models[number], socket.socket(fileno=os.dup(connection.fd))
        connection.close()
        if self._is_ending:  # the client must learn the cause, which the supervisor will soon know
            sock.close()
            return False

        def on_join(slot: int) -> None:
            model.end.table.rows[slot, 0] = self._ledger.note_join(number, slot, greeting)
            model.senders[slot] = sender = self._sender_of(model, greeting)
            self._engine.join(model.lane, slot, sender)

        is_admitted = model.end.admit(sock, on_join=on_join)
        if not is_admitted:
            sock.close()
        return is_admitted

    def catch_up(self) -> Future[None]:
        """Done when the slots of clients that have left are free."""
        return self._engine.between_batches(lambda: None)

    def figures(self) -> AgentFigures:
        return self._ledger.figures(
            {
                number: {
                    "clients": len(model.end.clients),
                    "waiting": self._engine.waiting(model.lane),
                    "version": model.lane.version,
                }
                for number, model in self._models.copy().items()
            }
        )

    def activity(self) -> Activity:
        return self._set_up.activity if self._is_loading else self._engine.activity()

    def watch_until(self, should_exit: threading.Event) -> None:
        """For a thread of its own. Afterwards it stops the engine, or else ends the process."""
        while not should_exit.wait(_STAMPS_S):
            self._warn_of_waiting(self.figures())
            self._ledger.save()
        time.sleep(self._start.stamps_delay_s)
        self._engine.stop()
        if not self._has_stopped.wait(_STOPPING_S):  # it is setting up, or in a long batch
            self._ledger.close()
            os._exit(0)

    def _add(self, number: int, name: str, spec: EngineSpec, packed: Packed) -> ModelFacts:
        from bench.devices.generators import Generators
        from bench.server.hosted_model import HostedModel

        self._is_loading, generators = True, Generators(None)
        try:
            model = HostedModel(spec, packed, perf_counter_ns, self._set_up)
            facts = model.start(self._engine, self._waiter, number, name, self._ledger.note_leave)
            generators = model.opened.model.generators
        except MODELS_FAILURES as error:
            for other in self._models.values():  # a failed capture of a graph may spoil the GPU
                other.lane.example.check()
            raise Declined(error) from None
        finally:  # checking a model seeds the generators that all models share
            seed = spec.sampling_seed
            generators.seed(None if seed is None else seed + (self._index << 32) + (number << 40))
            self._is_loading = False
        model.end.receipts = self._ledger.note_model(
            number, name, spec, model.opened.device.name, model.opened.batch_limit
        )
        self._models[number] = model
        if not number:
            process.freeze_objects()
        return facts

    def _remove(self, number: int) -> None:
        import torch

        self._engine.remove_model(self._models[number].lane)
        self._ledger.note_removal(number)
        del self._models[number]
        gc.collect()
        torch.cuda.empty_cache()

    def _sender_of(self, model: "HostedModel", greeting: Greeting) -> Sender:
        """One thread's clients of different models are one sender, as it asks them in turn."""
        thread = greeting.clock_host, greeting.pid, greeting.thread
        senders = (self._senders.setdefault((thread, n), Sender()) for n in itertools.count())
        return next(each for each in senders if each not in list(model.senders.values()))

    def _warn_of_waiting(self, figures: AgentFigures) -> None:
        wait_ms, waits = self._start.engine.server.max_wait_ms, figures.whole.mostly_waits()
        if wait_ms == "auto" or not waits:
            return
        with contextlib.suppress(OSError):  # whichever agent makes this folder first
            os.makedirs(os.path.join(self._start.scratch, "warned of waiting"))
            logging.getLogger("actorbench").warning(
                f"actorbench server: requests spend {waits[0] * 1e3:.3g} ms of their "
                f"{waits[1] * 1e3:.3g} ms waiting for other clients, while the device idles. "
                f'Try max_wait_ms="auto" in place of {wait_ms:g}.'
            )
