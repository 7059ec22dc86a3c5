"""The model of one process, with its log and profiler: for an agent, and for `local` alike."""

import contextlib

import numpy as np
import torch
from msgspec import structs

from bench.devices.costs import time_sizes
from bench.devices.profiler import Profiler
from bench.devices.protocol import run_batch
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device, slots_of
from bench.engine.log import BatchLog
from bench.engine.timing import with_steps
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
        self.device = self._opened.device
        self.log, self._finds_steps = BatchLog(), finds_steps
        self._advance = set_up.advance
        self.slots = slots_of(spec, self.device.signature)
        self._opened.model.generators.seed(spec.sampling_seed)
        self._profiler = None
        if profile:
            on_cuda = self.device.name.startswith("cuda")
            self._profiler = self.device.in_model_thread(lambda: Profiler(on_cuda, clock))

    def finish(self, process: ProcessHeader) -> tuple[ProcessHeader, Tables]:
        """Returns that header with what concerns the model, and the model's tables."""
        tables, names = self.log.tables(self.device.padded), list[str]()
        if self._profiler:
            tables["profile"], names = self.device.in_model_thread(self._profiler.finish)
        elif warmed := self._opened.warmed_sizes:  # a simulated device has its curve instead
            tables["costs"] = self._costs(warmed)
        self.device.close()
        model = self._opened.model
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
        rows = []
        with contextlib.suppress(Exception), torch.inference_mode():
            rows = time_sizes(self.device, warmed, self._advance)
            if self._finds_steps:
                rows = with_steps(rows, list(warmed), self._forward_ns)
        return np.array(rows, dtype_of(COSTS))

    def _forward_ns(self, size: int) -> int:
        start_ns, end_ns = run_batch(self.device, size)
        self._advance()
        return end_ns - start_ns
