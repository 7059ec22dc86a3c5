"""The profile pass as tables: kernels, CUDA API calls and CPU operators."""

from collections import defaultdict

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Events, Slice
from bench.analysis.result import Profile, ProfileRow

_TOP = 10


def summarise_profile(events: Events) -> Profile:
    start, end = events.window
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    running = []
    for agent in events.agents:
        inside = [s for s in events.processes[agent].slices if start <= s.start <= end]
        operators = [s for s in inside if s.track == "operator"]
        for each, own_ns in zip(operators, self_times(operators)):
            times["operator"][each.name].append(own_ns / 1e9)
        for each in inside:
            if each.track != "operator":
                times[each.track][each.name].append(_length(each) / 1e9)
        if kernels := [(s.start, s.end) for s in inside if s.track == "kernel"]:
            running.append(Intervals(*np.array(kernels).T).within(start, end).total / (end - start))
    launches = [sum(calls) for name, calls in times["api"].items() if "Launch" in name]
    has_gpu = bool(running)
    return Profile(
        window_s=(end - start) / 1e9,
        kernel_share=float(np.mean(running)) if has_gpu else None,
        kernel_s=sum(map(sum, times["kernel"].values())) if has_gpu else None,
        launch_s=sum(launches) if has_gpu else None,
        kernels=_table(times["kernel"] | times["copy"]),
        cuda_api=_table(times["api"]),
        cpu_operators=_table(times["operator"]),
    )


def self_times(slices: list[Slice]) -> list[float]:
    """Each slice's time without its children's, so that shares add up."""
    own = [_length(each) for each in slices]
    parents: list[int] = []
    for index in sorted(range(len(slices)), key=lambda i: (slices[i].start, -own[i])):
        while parents and (slices[parents[-1]].end or 0) <= slices[index].start:
            parents.pop()
        if parents:
            own[parents[-1]] -= _length(slices[index])
        parents.append(index)
    return [max(time, 0) for time in own]


def _length(each: Slice) -> float:
    return (each.end or each.start) - each.start


def _table(times: dict[str, list[float]]) -> list[ProfileRow]:
    whole = sum(map(sum, times.values())) or 1
    return [
        ProfileRow(
            name=name,
            share=sum(calls) / whole,
            total_s=sum(calls),
            calls=len(calls),
            mean_s=sum(calls) / len(calls),
            min_s=min(calls),
            max_s=max(calls),
        )
        for name, calls in sorted(times.items(), key=lambda item: -sum(item[1]))[:_TOP]
    ]
