"""The model of one process, with its log and profiler: for an agent, and for `local` alike."""

import torch

from bench.host.clock import Clock
from bench.roles.device_setup import open_device
from bench.roles.job import Job
from bench.serving.devices.profiler import Profiler
from bench.serving.log import BatchLog
from bench.serving.slots import Slots
from bench.store.tables import Tables


class ModelRunner:
    """Made and used by one thread."""

    def __init__(self, job: Job, index: int, clock: Clock, profile: bool) -> None:
        self.device = open_device(job.point, index, job.model_args, job.curves, clock)
        self.log = BatchLog()
        point, signature = job.point, self.device.signature
        self.slots = Slots(
            observers=len(point.observers_of(index)) if point.served else 1,
            games=point.in_flight,
            state_bytes=signature.state.nbytes,
            reply_bytes=signature.reply.nbytes,
            most_states=point.states_per_request,
            fewest_states=point.fewest_states,
        )
        # Forked processes would otherwise all sample the same actions.
        torch.manual_seed(job.point.seed * 1000 + index)
        self._profiler = None
        if profile:
            on_cuda = self.device.name.startswith("cuda")
            self._profiler = self.device.in_model_thread(lambda: Profiler(on_cuda, clock))

    def finish(self) -> tuple[Tables, tuple[str, ...]]:
        """Returns its tables, and the names of the profiler's events."""
        tables, names = self.log.tables(self.device.padded), list[str]()
        if self._profiler:
            tables["profile"], names = self.device.in_model_thread(self._profiler.finish)
        self.device.close()
        return tables, tuple(names)
