"""The model of an agent or of a `local` observer, with its batch log and profiler."""

import contextlib
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs

from bench.devices.profiler import Profiler
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device, slots_of
from bench.engine.log import BatchLog
from bench.engine.timing import Timer, with_steps
from bench.host.clock import Clock
from bench.plan.engine import EngineSpec
from bench.store.headers import ProcessHeader
from bench.store.tables import COSTS, Tables, dtype_of


class ModelRunner:
    """Made and used by one thread."""

    def __init__(
        self,
        spec: EngineSpec,
        clock: Clock,
        set_up: SetUp,
        profile: bool = False,
        finds_steps: bool = False,
    ) -> None:
        """With `finds_steps`, `finish` also looks for batch sizes at which the cost jumps."""
        self._opened = open_device(spec, clock, set_up)
        self.device, self.model = self._opened.device, self._opened.model
        self.copies = [self.device]
        unchecked = structs.replace(spec, model=replace(spec.model, check=False))
        while len(self.copies) < spec.copies:  # a simulated device holds no model, and serves all
            copy = self.device if spec.curve else open_device(unchecked, clock, set_up).device
            self.copies.append(copy)
        self.log, self._finds_steps = BatchLog(), finds_steps
        self._advance, self._has_graphs = set_up.advance, spec.server.cuda_graphs
        self.slots = slots_of(spec, self.device.signature)
        self.model.generators.seed(spec.sampling_seed)
        self._profiler = None
        if profile:
            on_cuda = self.device.name.startswith("cuda")
            self._profiler = self.device.in_model_thread(lambda: Profiler(on_cuda, clock))

    def finish(self, process: ProcessHeader) -> tuple[ProcessHeader, Tables]:
        """Returns the header with the model's details, and its tables."""
        tables, names = self.log.tables(self.device.padded), list[str]()
        if self._profiler:
            tables["profile"], names = self.device.in_model_thread(self._profiler.finish)
        elif warmed := self._opened.warmed_sizes:  # a simulated device has its curve instead
            tables["costs"] = self._costs(warmed)
        model = self.model
        header = structs.replace(
            process,
            notes=(*process.notes, *model.notes),
            warnings=model.warnings,
            largest_batch=model.largest_batch,
            device=self.device.name,
            device_description=self.device.description,
            state=self.device.signature.state.describe(),
            reply=self.device.signature.reply.describe(),
            parameters=model.parameters,
            profile_names=tuple(names),
            warmed_sizes=self._opened.warmed_sizes,
            tf32=self._opened.tf32,
        )
        return header, tables

    def _costs(self, warmed: tuple[int, ...]) -> np.ndarray:
        """The measurement is over, so a size at which the model fails must not spoil it."""
        rows, graphed, timer = [], {}, Timer(self.device, self._advance)
        with contextlib.suppress(Exception), torch.inference_mode():
            rows = timer.costs(warmed)
            if self._finds_steps:
                rows = with_steps(rows, list(warmed), timer.model_ns)
            if self._could_have_graphs(timer, warmed[0]):
                graphed = {size: timer.graphed_ns(size) for size, _ in rows}
        return np.array([(*row, graphed.get(row[0], 0)) for row in rows], dtype_of(COSTS))

    def _could_have_graphs(self, timer: Timer, size: int) -> bool:
        is_eager_on_gpu = self.device.name.startswith("cuda") and not self._has_graphs
        if not is_eager_on_gpu or self.device.signature.state.has_text:
            return False
        return not self.model.generators.draws_on_the_host(lambda: timer.call(size))
