"""The moments when a process took far longer than it usually does, and first calls at a size."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.stages import by_observer
from bench.analysis.read.events import Batches, DeviceInfo, Events
from bench.analysis.result import FirstCalls, Stalls
from bench.store.tables import CLOSE_REASONS

# A stall is at least this long, and this many times the stage's median.
SHORTEST_STALL_NS, TIMES_USUAL = 10_000_000, 10


@dataclass(frozen=True)
class StallsOf:
    process: str
    stage: str
    when: Intervals


def find_stalls(events: Events) -> list[StallsOf]:
    """Each process's stalls, by stage. In the user's own code, spans explain the gaps instead."""
    if events.source == "recording":
        return []
    found = []
    for process, stage, starts, ends in _stalled(events):
        when = Intervals(starts, ends).within(*events.window)
        if when.total:
            found.append(StallsOf(events.processes[process].name, stage, when))
    return found


def summarise_stalls(events: Events) -> tuple[Stalls, ...]:
    summaries = [
        Stalls(
            process=each.process,
            stage=each.stage,
            count=len(each.when.starts),
            mean_s=each.when.total / len(each.when.starts) / 1e9,
            longest_s=float((each.when.ends - each.when.starts).max() / 1e9),
            share=each.when.total / (events.window[1] - events.window[0]),
        )
        for each in find_stalls(events)
    ]
    return tuple(sorted(summaries, key=lambda stalls: -stalls.share))


def count_first_calls(events: Events) -> FirstCalls | None:
    times_ns: list[float] = []
    warmed_up_to = 0
    for agent, device in events.agents.items():
        own = events.batches.take(events.batches.agent == agent)
        cold = own.take(is_first_call(own, device))
        is_inside = events.inside(cold.forward_start) | events.inside(cold.forward_end)
        times_ns += (cold.forward_end - cold.forward_start)[is_inside].tolist()
        if len(cold):
            smaller = [size for size in device.warmed_sizes or () if size < cold.padded.min()]
            warmed_up_to = max(smaller, default=0)
    return FirstCalls(len(times_ns), sum(times_ns) / 1e9, warmed_up_to) if times_ns else None


def is_first_call(batches: Batches, device: DeviceInfo) -> np.ndarray:
    """For each of one device's batches, whether its size had never run before."""
    is_first = np.zeros(len(batches), bool)
    if device.warmed_sizes is not None:
        sizes, firsts = np.unique(batches.padded, return_index=True)
        is_first[firsts[~np.isin(sizes, device.warmed_sizes)]] = True
    return is_first


def is_stalled_forward(batches: Batches) -> np.ndarray:
    """For each batch, whether its forward took far longer than others of about its size."""
    lengths, kinds = batches.forward_end - batches.forward_start, np.frexp(batches.padded)[1]
    is_stalled = np.zeros(len(batches), bool)
    for kind in np.unique(kinds):
        is_stalled[kinds == kind] = _is_far_longer(lengths[kinds == kind])
    return is_stalled


def _is_far_longer(lengths: np.ndarray) -> np.ndarray:
    usual = float(np.median(lengths)) if len(lengths) else 0
    return lengths >= max(SHORTEST_STALL_NS, TIMES_USUAL * usual)


def _stalled(events: Events) -> Iterator[tuple[int, str, np.ndarray, np.ndarray]]:
    """A process and one of its stages, with the starts and ends of its stalls."""
    for agent, device in events.agents.items():
        own = events.batches.take(events.batches.agent == agent)
        rows = is_stalled_forward(own) & ~is_first_call(own, device)
        yield agent, "forward", own.forward_start[rows], own.forward_end[rows]
        stages = {"prepare": (own.closed, own.gathered), "reply": (own.ready, own.done)}
        # In a server, an update or a client that leaves also delays a batch.
        if events.served and events.source == "run":
            stages["queue"] = (_could_close(events, own), own.closed)
        for stage, (starts, ends) in stages.items():
            rows = _is_far_longer(ends - starts)
            yield agent, stage, starts[rows], ends[rows]
    if events.source == "server":
        return  # its clients' pauses are the user's own work
    requests = events.requests
    for observer, own_rows in by_observer(events):
        think_start, sent = requests.think_start[own_rows], requests.sent[own_rows]
        if events.setup.emulated_workers:  # their pauses are planned, and hold up no other game
            think_start = sent
        rows = _is_far_longer(sent - think_start)
        yield observer, "think", think_start[rows], sent[rows]
        if events.served:
            replied, received = requests.replied[own_rows], requests.received[own_rows]
            away = received - replied - Intervals(think_start, sent).covered(replied, received)
            rows = _is_far_longer(away)
            yield observer, "to_observer", (received - away)[rows], received[rows]


def _could_close(events: Events, batches: Batches) -> np.ndarray:
    """When the agent was free, and nothing kept it from closing each batch."""
    is_timed_out = batches.reason == CLOSE_REASONS.index("deadline")
    due = np.where(is_timed_out, batches.first_read + events.setup.max_wait_ns, batches.last_read)
    free = np.append(-np.inf, batches.done[:-1])[: len(batches)]
    return np.minimum(np.maximum(due, free), batches.closed)
