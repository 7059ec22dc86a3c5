"""Correct the clocks of one saved group, and join each request to its batch."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

from bench.analysis.read.events import Batches, Events, Process, Requests, Slice
from bench.plan.settings import Point
from bench.store import tables
from bench.store.clock_fit import ClockFit, fit_clock
from bench.store.tables import Record

Correct = Callable[[np.ndarray], np.ndarray]
Part = dict[str, np.ndarray]
CPU_COUNTER = "CPU (cores)"
GPU_COUNTERS = {
    "utilisation_percent": ("GPU utilisation (%)", 1),
    "memory_bytes": ("GPU memory (MiB)", 2**-20),
    "power_mw": ("GPU power (W)", 1e-3),
}


def merge(record: Record, point: Point) -> Events:
    """Empties the record's tables. Raises ValueError or KeyError if they do not fit the point."""
    names, metas = list(point.ranks), record.meta["processes"]
    origin_ns = record.meta["phases"][0][1]
    processes, correct = [], {}
    for name in names:
        fit = ClockFit()
        if name != "coordinator":
            same_host = metas[name]["clock_host"] == metas["coordinator"]["clock_host"]
            fit = fit_clock(record.tables[f"{name}/probes"], same_host)
        correct[name] = partial(fit.correct, origin_ns=origin_ns)
        processes.append(
            Process(
                *(name, metas[name], fit.offsets_ns[0], fit.drift, fit.bound_ns),
                fit.round_trip_ns,
                _counters(record, name, correct[name]),
                _phases(record) if name == "coordinator" else _profile(record, name, correct[name]),
            )
        )

    teams = {name: [name] for name in point.observer_names}
    if point.served:
        teams = {name: point.observers_of(k) for k, name in enumerate(point.agent_names)}
    requests: list[Part] = []
    batches: list[Part] = []
    for agent, observers in teams.items():
        first_batch = sum(len(part["closed"]) for part in batches)
        served = record.tables.pop(f"{agent}/served")
        own = _batches(record.tables.pop(f"{agent}/batches"), served, correct[agent])
        batches.append(own | {"agent": np.full(len(own["closed"]), names.index(agent))})
        batch_of = first_batch + np.repeat(np.arange(len(own["closed"])), own["requests"])
        # A slot holds one request at a time, so its nth send is its nth row at the agent.
        by_slot, taken = np.argsort(served["slot"], kind="stable"), 0
        for seat, name in enumerate(observers):
            part = _observed(record, name, correct[name])
            rows = by_slot[taken : taken + len(part["game"])]
            taken += len(part["game"])
            if not np.array_equal(served["slot"][rows], seat * point.in_flight + part["game"]):
                raise ValueError(f"{name} sent other requests than {agent} served")
            part |= {stamp: correct[agent](served[stamp][rows]) for stamp in ("read", "replied")}
            part |= {"states": served["states"][rows].astype(np.int32), "batch": batch_of[rows]}
            requests.append(part | {"observer": np.full(len(rows), names.index(name), np.int32)})
        if taken != len(served):
            raise ValueError(f"{agent} served requests that nobody sent")
    return Events(
        *(processes, Requests.join(requests), Batches.join(batches)),
        *(record.meta["wall_ns"], record.meta["transport"]),
    )


def _observed(record: Record, name: str, correct: Correct) -> Part:
    sends, receipts = (record.tables.pop(f"{name}/{kind}") for kind in ("sends", "receipts"))
    sends, receipts = (t[np.argsort(t["game"], kind="stable")] for t in (sends, receipts))
    if not np.array_equal(sends["game"], receipts["game"]):
        raise ValueError(f"{name} got other replies than it asked for")
    part = {stamp: correct(sends[stamp]) for stamp in ("think_start", "due", "sent")}
    part |= {column: sends[column].astype(np.int32) for column in ("game", "episode")}
    return part | {"received": correct(receipts["received"])}


def _batches(table: np.ndarray, served: np.ndarray, correct: Correct) -> Part:
    stamps = ("closed", "forward_start", "forward_end", "ready", "done")
    part = {
        name: correct(table[name]) if name in stamps else table[name].copy()
        for name in tables.BATCHES
    }
    firsts = np.cumsum(table["requests"]) - table["requests"]
    for name, choose in (("first_read", np.minimum), ("last_read", np.maximum)):
        part[name] = correct(choose.reduceat(served["read"], firsts))
    return part


def _counters(
    record: Record, name: str, correct: Correct
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """A counter's value holds from its time until the next."""
    cpu, gpu = record.tables[f"{name}/cpu"], record.tables[f"{name}/gpu"]
    cores = np.maximum(np.diff(cpu["used"]), 0) / np.maximum(np.diff(cpu["at"]), 1)
    counters = {CPU_COUNTER: (correct(cpu["at"]), np.append(cores, 0))}
    for column, (title, scale) in GPU_COUNTERS.items():
        samples = gpu[gpu[column] >= 0]
        if len(samples):
            counters[title] = (correct(samples["at"]), samples[column] * scale)
    return counters


def _phases(record: Record) -> list[Slice]:
    phases = record.meta["phases"]
    origin_ns = phases[0][1]
    return [
        Slice("phases", name, start - origin_ns, end - origin_ns)
        for (name, start), (_, end) in itertools.pairwise(phases)
    ]


def _profile(record: Record, name: str, correct: Correct) -> list[Slice]:
    table = record.tables.get(f"{name}/profile")
    if table is None:
        return []
    titles = record.meta["processes"][name]["profile_names"]
    columns = (table["kind"], table["name"], correct(table["start"]), correct(table["end"]))
    return [
        Slice(tables.PROFILE_KINDS[kind], titles[title], start, end)
        for kind, title, start, end in zip(*(column.tolist() for column in columns))
    ]
