"""Time the model alone at each batch size: back to back, and as an agent serves it."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from msgspec import structs

from bench.devices.cpu import CpuDevice
from bench.devices.cuda import CudaDevice
from bench.devices.protocol import Device
from bench.engine.activity import Activity, SetUp
from bench.engine.device_setup import compiled, place, select
from bench.engine.timing import find_step
from bench.errors import BadInput, is_out_of_memory
from bench.models.load import load_model
from bench.models.vetting import vetted
from bench.plan import limits
from bench.roles.job import Job
from bench.store import tables
from bench.store.archive import Archive
from bench.store.headers import TimingsHeader

WARM_UP_CALLS, MOST_CALLS, FEWEST_CALLS = 10, 1000, 3
_BUDGET_NS = 1_000_000_000  # for the warm-up, and for each way of timing, at each size
_BLOCKS = 10
_SEARCH_BUDGET_NS = 50_000_000  # for each size that the search for a step looks at
_LONGEST_SEARCHED_NS = 500_000_000  # with slower calls, that search would take minutes
_LARGEST_COMPILED = 32  # a larger size might not fit, and compiles in its own warm-up if it must


class ForwardTimer:
    def __init__(self, timeout_s: float, set_up: SetUp) -> None:
        self._longest_call_ns = timeout_s * 1e9 / 4  # well short of what counts as a hang
        self._set_up, self._calls = set_up, 0

    def activity(self) -> Activity:
        activity = self._set_up.activity
        return replace(activity, step=activity.step + self._calls)

    def measure(self, job: Job, sizes: list[int]) -> Iterator[Archive[TimingsHeader]]:
        """Yields all the rows so far after each size, since a later one may end the process."""
        spec, log = job.engine(0), tables.Log(tables.TIMINGS)
        server = replace(spec.server, overlap=False)
        spec = structs.replace(spec, server=server, batch_limit=max(sizes))
        where = select(spec)
        eager = vetted(load_model(spec, where), spec, where, self._set_up.advance)
        model = compiled(eager, spec, where, min(max(sizes), _LARGEST_COMPILED), self._set_up)
        name = description = ""

        def placed_at(size: int) -> CpuDevice | CudaDevice:
            nonlocal name, description
            if size * model.signature.state.nbytes > limits.SLOT_BYTES:
                raise MemoryError
            placed = place(model, eager, spec, where, [size], time.perf_counter_ns, self._set_up)
            name, description = placed.name, placed.description
            self._set_up.begin(f"running the model at batch size {size}")
            return placed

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
                    self._time(placed_at(size), size, log)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if not len(log):
                    raise BadInput(f"out of memory at the smallest batch size, {size}") from None
                yield so_far(out_of_memory=size)
                return
            yield so_far()
            if len(last):
                self._time_any_step(last[0], log.table()[-1], placed_at, log)
                yield so_far()

    @torch.inference_mode()
    def _time_any_step(
        self,
        low: np.void,
        high: np.void,
        placed_at: Callable[[int], CpuDevice | CudaDevice],
        log: tables.Log,
    ) -> None:
        """If the cost jumps between these two rows, time the sizes on both sides of the jump."""

        def cost_of(size: int) -> float:
            placed = placed_at(size)
            times = [self._serve(placed, size)[0] for _ in range(2)]
            while len(times) < MOST_CALLS and sum(times) < _SEARCH_BUDGET_NS:
                times.append(self._serve(placed, size)[0])
            return float(np.median(times[1:]))

        ends = int(low["batch_size"]), int(high["batch_size"])
        if high["median"] > _LONGEST_SEARCHED_NS or ends[1] - ends[0] == 1:
            return
        below = find_step(*ends, (float(low["median"]), float(high["median"])), cost_of)
        for size in [below, below + 1] if below else []:
            if size not in ends:
                self._time(placed_at(size), size, log)

    def _time(self, placed: CpuDevice | CudaDevice, size: int, log: tables.Log) -> None:
        warm_up: list[int] = []
        while len(warm_up) < WARM_UP_CALLS and (len(warm_up) < 2 or sum(warm_up) < _BUDGET_NS):
            warm_up.append(self._serve(placed, size)[0])
        calls = int(np.clip(_BUDGET_NS // np.mean(warm_up[1:]), FEWEST_CALLS, MOST_CALLS))
        blocks = min(_BLOCKS, calls)
        each = calls // blocks
        # In alternating blocks, so that a change in the machine's speed touches both figures alike.
        back_to_back, served = [], []
        for _ in range(blocks):
            self._calls += 1
            start_ns = time.perf_counter_ns()
            placed.run_back_to_back(size, each)
            back_to_back.append((time.perf_counter_ns() - start_ns) / each)
            served += [self._serve(placed, size) for _ in range(each)]
        # Means, since a rate depends on them: a slow call now and then is part of the cost.
        whole, launching = np.array(served).T
        times = [
            np.mean(back_to_back),
            whole.mean(),
            launching.mean(),
            np.median(whole),
            whole.max(),
        ]
        log.add(size, blocks * each, *(round(float(time_ns)) for time_ns in times))

    def _serve(self, device: Device, size: int) -> tuple[int, int]:
        """How long a whole call takes, and how much of that keeps the agent from other work."""
        self._calls += 1
        start_ns = time.perf_counter_ns()
        ticket = device.submit(0, size)
        submitted_ns = time.perf_counter_ns()
        device.wait(ticket)
        return time.perf_counter_ns() - start_ns, submitted_ns - start_ns
