"""Read one saved group: correct its clocks, and join each request to its batch."""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.agent_log import AgentLog, Correct, count_as_thinking
from bench.analysis.read.events import (
    CPU_COUNTER,
    GPU_COUNTERS,
    Batches,
    Correction,
    Counter,
    DeviceInfo,
    Events,
    Part,
    Process,
    Profiled,
    Requests,
    Setup,
    Slice,
)
from bench.analysis.read.robots import read_robots
from bench.analysis.read.target import read_target
from bench.analysis.read.training import in_whole_steps, read_training
from bench.errors import Damaged
from bench.plan.settings import Point
from bench.store import tables
from bench.store.archive import Archive
from bench.store.clock_fit import ClockFit, fit_clock
from bench.store.headers import GroupHeader

Group = Archive[GroupHeader]


def read_group(group: Group, point: Point, path: Path, is_profile_pass: bool = False) -> Events:
    """The group's events. Its tables are emptied to save memory. `path` is for messages."""
    _check_complete(group, point, path)
    header = group.header
    processes = []
    correct: dict[str, Correct] = {}
    for name, role in point.roles.items():
        own, fit = header.processes[name], ClockFit()
        if role != "coordinator":
            same_host = own.clock_host == header.processes["coordinator"].clock_host
            fit = fit_clock(group.tables[f"{name}/probes"], same_host)
        correct[name] = partial(fit.correct, origin_ns=header.phases[0][1])
        cpu = group.tables[f"{name}/cpu"]
        updates = _times(group, f"{name}/updates", correct[name], "start", "end")
        process = Process(
            name=name,
            role=role,
            host=own.host,
            clock_host=own.clock_host,
            cores=own.cores,
            device=_device(group, name, point.model_copies)
            if name in point.model_runners
            else None,
            clock=Correction(True, fit.offsets_ns[0], fit.drift, fit.bound_ns, fit.round_trip_ns),
            spinning=_cores(cpu, "spun", correct[name]),
            idle_cores=_cores(cpu, "idle", correct[name]) if (cpu["idle"] >= 0).all() else None,
            counters=_counters(group, name, correct[name]),
            timers=_times(group, f"{name}/timers", correct[name], "due", "sent"),
            blocked=_times(group, f"{name}/blocked", correct[name], "start", "end"),
            updates=updates,
            other_work=Intervals(*updates) if updates and point.served else None,
            slices=_phases(header) if role == "coordinator" else [],
            profiled=_profile(group, name, correct[name]),
        )
        processes.append(process)
    target, warnings = None, tuple[str, ...]()
    if point.target:
        observed = {
            name: _observed(group, name, correct[name], path) for name in point.observer_names
        }
        (requests, target, warnings), batches = (
            read_target(group, point, observed, path),
            Batches.join([]),
        )
    else:
        requests, batches = _join(group, point, correct, path)
    if "window" in header.cut_short:
        # Later replies came while the load was already thinning out.
        stop_ns = dict(header.phases).get("stop", np.inf) - header.phases[0][1]
        requests.episode[requests.received > stop_ns] = -1
    headers = header.processes.values()
    has_graphs = point.cuda_graphs and any("cuda" in each.device for each in headers)
    setup = Setup(
        transport=header.transport,
        served=point.served,
        reads_during_batches=header.transport.startswith("rpc"),
        overlaps=point.overlap,
        pads_batches=has_graphs
        or bool(point.pad_batches or (batches.padded > batches.states).any()),
        max_batch=None if target else point.batch_limit(),
        max_wait_ns=np.inf if point.max_wait_ms == "auto" else point.max_wait_ms * 1e6,
        rate=point.rate,
        never_sent=sum(each.never_sent for each in headers),
        emulated_workers=point.observers * point.in_flight if point.is_emulated else point.robots,
        spare_ranks=header.spare_ranks,
        master_address=header.store,
        cut_short=header.cut_short,
        prorates_requests=header.prorates_requests,
    )
    events = Events(
        source="run",
        setup=setup,
        processes=processes,
        requests=requests,
        batches=batches,
        wall_ns=header.wall_ns,
        notes=tuple(note for each in headers for note in each.notes),
        warnings=(*warnings, *(warning for each in headers for warning in each.warnings)),
        target=target,
    )
    if target:  # the time that requests took to fail is part of the window
        failed_at = target.failed.received[target.failed.episode >= 0]
        notes = events.notes + target.header.notes
        events = replace(events, notes=notes, lasts_until=float(failed_at.max(initial=0)))
    if point.control_hz:
        return replace(events, robots=read_robots(group, events, point, correct, path))
    if not point.train_batch:
        return events
    events = replace(events, training=read_training(group, point, correct["learner"], path))
    if is_profile_pass:  # which is too short for whole steps
        return events
    if len(group.tables["learner/steps"]) < 2:
        raise Damaged(path, "its learner made no steps")
    stops = [at for phase, at in header.phases if phase == "stop"] or [header.phases[-1][1]]
    return in_whole_steps(events, point, stops[0] - header.phases[0][1])


def _check_complete(group: Group, point: Point, path: Path) -> None:
    if set(group.header.processes) != set(point.roles):
        raise Damaged(path, "its processes are not those of its point in run.json")
    for name, role in point.roles.items():
        kinds = ["cpu", "gpu"]
        if role != "coordinator":
            kinds.append("probes")
        if role == "observer":
            kinds += ["sends", "receipts"]
        if role == "observer" and point.is_emulated:
            kinds.append("timers")
        if name in point.model_runners:
            kinds += ["served", "batches"]
        group.require([f"{name}/{kind}" for kind in kinds], path)
        if role != "coordinator" and not len(group.tables[f"{name}/probes"]):
            raise Damaged(path, f"{name} has no probes of its clock")


def _join(
    group: Group, point: Point, correct: dict[str, Correct], path: Path
) -> tuple[Requests, Batches]:
    index_of = {name: index for index, name in enumerate(point.roles)}
    requests: list[Part] = []
    batches: list[Part] = []
    for number, agent in enumerate(point.model_runners):
        served, table = (group.tables.pop(f"{agent}/{kind}") for kind in ("served", "batches"))
        if not tables.holds_all(table, served):
            raise Damaged(path, f"{agent}'s batches do not hold the requests that it served")
        first_batch = sum(len(part["closed"]) for part in batches)
        log = AgentLog(served, table, correct[agent], index_of[agent], first_batch)
        batches.append(log.batch_columns())
        # A slot holds one request at a time, so its nth send is its nth row at the agent.
        by_slot, taken = np.argsort(served["slot"], kind="stable"), 0
        for position, name in enumerate(point.observers_of(number) if point.served else [agent]):
            part = _observed(group, name, correct[name], path)
            rows = by_slot[taken : taken + len(part["game"])]
            taken += len(part["game"])
            if not np.array_equal(served["slot"][rows], position * point.in_flight + part["game"]):
                raise Damaged(path, f"{name} sent other requests than {agent} served")
            part["observer"] = np.full(len(rows), index_of[name], np.int32)
            part |= log.request_columns(rows)
            resumed = group.tables.pop(f"{name}/resumed", tables.empty("resumed"))
            if ((resumed["row"] < 0) | (resumed["row"] >= len(rows))).any():
                raise Damaged(path, f"{name} resumed requests that it never sent")
            count_as_thinking(part, resumed["row"], resumed["waited_us"])
            requests.append(part)
        if taken != len(served):
            raise Damaged(path, f"{agent} served requests that nobody sent")
    return Requests.join(requests), Batches.join(batches)


def _observed(group: Group, name: str, correct: Correct, path: Path) -> Part:
    """An observer's own stamps, by game, and within a game in the order sent."""
    sends, receipts = (group.tables.pop(f"{name}/{kind}") for kind in ("sends", "receipts"))
    sends, receipts = tables.by_game(sends), tables.by_game(receipts)
    if not np.array_equal(sends["game"], receipts["game"]):
        raise Damaged(path, f"{name} got other replies than it asked for")
    return {
        "game": sends["game"].astype(np.int32),
        "episode": sends["episode"].astype(np.int32),
        "think_start": correct(sends["think_start"]),
        "due": correct(sends["due"]),
        "sent": correct(sends["sent"]),
        "received": correct(receipts["received"]),
    }


def _device(group: Group, name: str, copies: int) -> DeviceInfo:
    own = group.header.processes[name]
    costs = group.tables.get(f"{name}/costs", tables.empty("costs"))
    return DeviceInfo(
        name=own.device,
        description=own.device_description,
        state=own.state,
        reply=own.reply,
        warmed_sizes=own.warmed_sizes,
        tf32=own.tf32,
        parameters=own.parameters,
        largest_batch=own.largest_batch,
        costs_ns=tuple(costs[["batch_size", "forward"]].tolist()),
        graphed_ns=tuple(costs[["batch_size", "graphed"]][costs["graphed"] > 0].tolist()),
        models={n: f"copy {n + 1}" for n in range(copies)} if copies > 1 else {},
    )


def _cores(cpu: np.ndarray, column: str, correct: Correct) -> Counter:
    """From a running total of CPU time to the cores in use."""
    cores = np.maximum(np.diff(cpu[column]), 0) / np.maximum(np.diff(cpu["at"]), 1)
    return correct(cpu["at"]), np.append(cores, 0)


def _counters(group: Group, name: str, correct: Correct) -> dict[str, Counter]:
    cpu, gpu = group.tables[f"{name}/cpu"], group.tables[f"{name}/gpu"]
    counters = {CPU_COUNTER: _cores(cpu, "used", correct)}
    for column, (title, scale) in GPU_COUNTERS.items():
        samples = gpu[gpu[column] >= 0]
        if len(samples):
            counters[title] = (correct(samples["at"]), samples[column] * scale)
    return counters


def _times(
    group: Group, name: str, correct: Correct, first: str, second: str
) -> tuple[np.ndarray, np.ndarray] | None:
    """Two columns of a table that only some processes have."""
    table = group.tables.pop(name, None)
    return None if table is None else (correct(table[first]), correct(table[second]))


def _phases(header: GroupHeader) -> list[Slice]:
    origin_ns = header.phases[0][1]
    return [
        Slice("phases", name, start - origin_ns, end - origin_ns)
        for (name, start), (_, end) in itertools.pairwise(header.phases)
    ]


def _profile(group: Group, name: str, correct: Correct) -> Profiled | None:
    table = group.tables.get(f"{name}/profile")
    names = group.header.processes[name].profile_names
    return None if table is None else Profiled.of(table, names, correct)
