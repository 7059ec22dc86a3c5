"""The model of one process, with its log and profiler: for an agent, and for `local` alike."""

import torch

from bench.host.clock import Clock
from bench.roles.device_setup import open_device
from bench.roles.job import Job
from bench.serving.devices.profiler import Profiler
from bench.serving.log import BatchLog
from bench.store.tables import Tables


class ModelRunner:
    """Made and used by one thread."""

    def __init__(self, job: Job, index: int, clock: Clock, profile: bool) -> None:
        self.device = open_device(job.point, index, job.model_args, job.curves, clock)
        self.log = BatchLog()
        # Forked processes would otherwise all sample the same actions.
        torch.manual_seed(job.point.seed * 1000 + index)
        self._profiler = Profiler(self.device.name.startswith("cuda"), clock) if profile else None

    def finish(self) -> tuple[Tables, tuple[str, ...]]:
        """Returns its tables, and the names of the profiler's events."""
        tables, names = self.log.tables(self.device), list[str]()
        if self._profiler:
            tables["profile"], names = self._profiler.finish()
        self.device.close()
        return tables, tuple(names)
