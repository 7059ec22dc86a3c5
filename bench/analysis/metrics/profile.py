"""What torch.profiler saw, in a run's profile pass or in a user's own trace."""

from dataclasses import replace

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.gpu_time import (
    GpuTime,
    find_start_up,
    is_launch,
    measure_launching,
    unexplained_waits,
)
from bench.analysis.profile_result import Profile, ProfiledPart, ProfileRow
from bench.analysis.read.events import Events, Profiled, rows_by
from bench.store import tables

_TOP, _MOST_STEPS, _MOST_ANNOTATIONS = 10, 1000, 100
STEP = "ProfilerStep#"


def summarise_profile(events: Events) -> Profile:
    """Summarise a run's profile pass, whose batches say when the model ran."""
    (start, end), parts, forwards = events.window, [], {}
    for agent in events.agents:
        if own := events.processes[agent].profiled:
            own = own.take(events.inside(own.start))
            # Each agent counts as a device of its own, and no two share a thread.
            threads = own.thread * len(events.processes) + agent
            parts.append(replace(own, thread=threads, device=np.full(len(own), agent)))
            batches = events.batches.take(events.batches.agent == agent)
            forwards[agent] = Intervals(batches.forward_start, batches.forward_end)
    profiled = Profiled.join([dict(vars(part)) for part in parts])
    return _summarise(profiled, start, end, forwards)


def summarise_trace(profiled: Profiled) -> Profile:
    return _summarise(profiled, float(profiled.start.min()), float(profiled.end.max()), None)


def _summarise(
    profiled: Profiled, start: float, end: float, forwards: dict[int, Intervals] | None
) -> Profile:
    time = GpuTime(profiled, host_by_device=forwards is not None)
    window = Intervals(np.array([start]), np.array([end]))
    whole, launches = time.part("whole", 1, window), profiled.take(is_launch(profiled))
    start_up = find_start_up(launches, time, start, end)
    steady, has_gpu = window.without(start_up), bool(time.kernels)
    kernels = profiled.take(profiled.kind == tables.KERNEL)
    on_device = profiled.take(np.isin(profiled.kind, (tables.KERNEL, tables.COPY)))
    calls = profiled.take(profiled.kind == tables.API)
    operators = profiled.take(profiled.kind == tables.OPERATOR)
    unexplained = unexplained_waits(profiled).shared_with(steady)
    return Profile(
        window_s=(end - start) / 1e9,
        kernel_share=whole.kernel_share,
        kernel_s=float((kernels.end - kernels.start).sum() / 1e9) if has_gpu else None,
        launch_s=float((launches.end - launches.start).sum() / 1e9) if has_gpu else None,
        kernels=_table(on_device.name, on_device.end - on_device.start),
        cuda_api=_table(calls.name, calls.end - calls.start),
        cpu_operators=_table(operators.name, self_times(operators)),
        kernel_calls=len(kernels),
        launch_calls=len(launches),
        idle_while=whole.idle_while,
        steps=_steps(profiled, time, window),
        start_up=time.part("start-up", 1, start_up) if start_up.total and has_gpu else None,
        steady=time.part("steady state", 1, steady) if has_gpu else None,
        launching=measure_launching(profiled, time, steady, forwards) if has_gpu else None,
        unexplained_wait=unexplained / steady.total if has_gpu and steady.total else None,
    )


def self_times(operators: Profiled) -> np.ndarray:
    """Each operator's time without that of the operators it calls, so that shares add up."""
    lengths = operators.end - operators.start
    own = lengths.copy()
    for _, rows in rows_by(operators.thread):
        rows = rows[np.lexsort((-lengths[rows], operators.start[rows]))]
        starts, ends = operators.start[rows].tolist(), operators.end[rows].tolist()
        in_children = [0.0] * len(rows)
        parents: list[int] = []
        for index, (start, end) in enumerate(zip(starts, ends)):
            while parents and ends[parents[-1]] <= start:
                parents.pop()
            if parents:
                in_children[parents[-1]] += min(end, ends[parents[-1]]) - start
            parents.append(index)
        own[rows] -= in_children
    return own.clip(0)


def _by_name(names: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct names, and each row's index into them."""
    known: dict[str, int] = {}
    which = np.array([known.setdefault(name, len(known)) for name in names.tolist()], int)
    return list(known), which


def _table(names: np.ndarray, times_ns: np.ndarray) -> list[ProfileRow]:
    (distinct, which), times = _by_name(names), times_ns / 1e9
    totals, rows = np.bincount(which, times), []
    for index in np.argsort(-totals, kind="stable")[:_TOP].tolist():
        calls = times[which == index]
        row = ProfileRow(
            name=distinct[index],
            share=float(totals[index] / (totals.sum() or 1)),
            total_s=float(totals[index]),
            calls=len(calls),
            mean_s=float(calls.mean()),
            min_s=float(calls.min()),
            max_s=float(calls.max()),
        )
        rows.append(row)
    return rows


def _steps(profiled: Profiled, time: GpuTime, window: Intervals) -> tuple[ProfiledPart, ...]:
    """The profiler's steps in their order, then the annotations that last longest."""
    # Early versions of torch wrote their steps as operators.
    is_step = np.array([name.startswith(STEP) for name in profiled.name.tolist()], bool)
    marked = profiled.take(is_step | (profiled.kind == tables.ANNOTATION))
    if not (len(marked) and window.total):
        return ()
    marked = marked.take(np.argsort(marked.start, kind="stable"))
    names, which = _by_name(marked.name)
    steps = [index for index, name in enumerate(names) if name.startswith(STEP)]
    longest = np.argsort(-np.bincount(which, marked.end - marked.start), kind="stable").tolist()
    others = [index for index in longest if not names[index].startswith(STEP)]
    rows_of, parts = dict(rows_by(which)), []
    for index in steps[:_MOST_STEPS] + others[:_MOST_ANNOTATIONS]:
        when = Intervals(marked.start[rows_of[index]], marked.end[rows_of[index]])
        parts.append(time.part(names[index], len(rows_of[index]), when))
    return tuple(parts)
