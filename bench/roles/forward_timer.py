"""`forward`'s process: time the model alone at each batch size, until time or memory ends."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs

from bench.engine.activity import Activity, SetUp
from bench.engine.device_setup import compiled, make_device, select
from bench.engine.timing import Timer, find_step
from bench.errors import BadInput, is_out_of_memory
from bench.models.load import load_model
from bench.models.vetting import vetted
from bench.plan import limits
from bench.roles.job import Job
from bench.store import tables
from bench.store.archive import Archive
from bench.store.headers import TimingsHeader

_LONGEST_SEARCHED_NS = 500_000_000  # with slower calls, a search for steps would take minutes
_LARGEST_COMPILED = 32  # a larger size might not fit, and compiles in its own warm-up if it must


class ForwardTimer:
    def __init__(self, timeout_s: float, set_up: SetUp) -> None:
        self._longest_call_ns = timeout_s * 1e9 / 4  # well short of what counts as a hang
        self._set_up, self._calls = set_up, 0

    def activity(self) -> Activity:
        activity = self._set_up.activity
        return replace(activity, step=activity.step + self._calls)

    def _count_call(self) -> None:
        self._calls += 1

    def measure(self, job: Job, sizes: list[int]) -> Iterator[Archive[TimingsHeader]]:
        """Yields all the rows so far after each size, since a later one may end the process."""
        spec, log = job.engine(0), tables.Log(tables.TIMINGS)
        server = replace(spec.server, overlap=False)
        spec = structs.replace(spec, server=server, batch_limit=max(sizes))
        where = select(spec)
        eager = vetted(load_model(spec, where), spec, where, self._set_up.advance)
        model = compiled(eager, spec, where, min(max(sizes), _LARGEST_COMPILED), self._set_up)
        name = description = ""

        def timer_for(size: int) -> Timer:
            nonlocal name, description
            if size * model.signature.state.nbytes > limits.SLOT_BYTES:
                raise MemoryError
            device = make_device(
                model, eager, spec, where, [size], time.perf_counter_ns, self._set_up
            )
            name, description = device.name, device.description
            self._set_up.begin(f"running the model at batch size {size}")
            return Timer(device, self._count_call)

        def so_far(
            out_of_memory: int | None = None, too_slow: int | None = None
        ) -> Archive[TimingsHeader]:
            header = TimingsHeader(
                device=name,
                device_description=description,
                state=model.signature.state.describe(),
                reply=model.signature.reply.describe(),
                parameters=eager.parameters,
                out_of_memory=out_of_memory,
                too_slow=too_slow,
                warnings=eager.warnings,
            )
            return Archive(header, {"timings": np.sort(log.table(), order="batch_size")})

        for size in sizes:
            last = so_far().tables["timings"][-1:]
            if any(last["served"] / last["batch_size"] * size > self._longest_call_ns):
                yield so_far(too_slow=size)
                return
            try:
                with torch.inference_mode():
                    log.add(*timer_for(size).timings(size))
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not len(log):
                    raise BadInput(f"out of memory at the smallest batch size, {size}") from None
                yield so_far(out_of_memory=size)
                return
            yield so_far()
            if len(last):
                _time_step(last[0], log.table()[-1], timer_for, log)
                yield so_far()


@torch.inference_mode()
def _time_step(
    low: np.void, high: np.void, timer_for: Callable[[int], Timer], log: tables.Log
) -> None:
    """If the cost jumps between these two rows, time the sizes on both sides of the jump."""
    ends = int(low["batch_size"]), int(high["batch_size"])
    if high["median"] > _LONGEST_SEARCHED_NS or ends[1] - ends[0] == 1:
        return
    costs = float(low["median"]), float(high["median"])
    below = find_step(*ends, costs, lambda size: timer_for(size).median_ns(size))
    for size in [below, below + 1] if below else []:
        if size not in ends:
            log.add(*timer_for(size).timings(size))
