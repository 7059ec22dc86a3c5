"""Link recorded requests, receipts and batches by their keys."""

import bisect
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bench.analysis.read.events import Batches, Requests
from bench.analysis.read.iterations import number
from bench.analysis.read.recordings import Event, Recording
from bench.store import tables

# For each key, a start, an end and the row that it belongs to.
ByKey = dict[str, list[tuple[float, float, int]]]


def link(processes: list[Recording], skip: int) -> tuple[Requests, Batches]:
    requests, sends = _requests(processes, skip)
    # With requests, they alone set the window, and need their batches whatever is skipped.
    batches, members = _batches(processes, 0 if len(requests) else skip)
    start, end = _recorded_by_all(processes)
    requests.episode[(requests.sent < start) | (requests.sent > end)] = -1
    receipts: ByKey = defaultdict(list)
    for process in processes:
        for event in process.events:
            if event.kind == tables.RECEIVED:
                receipts[event.name].append((event.start, event.start, 0))
    is_whole = not any(process.dropped for process in processes)
    slack = 2.0 * max(process.bound_ns for process in processes)

    def pairs(outer: ByKey, inner: ByKey) -> Iterator[tuple[tuple[float, float, int], float, int]]:
        for key in outer.keys() & inner.keys():
            yield from _pairs(sorted(outer[key]), sorted(inner[key]), is_whole, slack)

    for (_, _, row), read, _ in pairs(sends, receipts):
        requests.read[row] = read
    for (_, _, row), _, batch in pairs(sends, members):
        requests.batch[row] = batch
        requests.states[row] = batches.states[batch] / batches.requests[batch]
    until_next: ByKey = {}
    for key, own in receipts.items():
        times = sorted(time for time, _, _ in own)
        until_next[key] = [(time, end, 0) for time, end in zip(times, [*times[1:], math.inf])]
    for (read, _, _), _, batch in pairs(until_next, members):
        batches.first_read[batch] = np.fmin(batches.first_read[batch], read)
    return requests, batches


def _recorded_by_all(processes: list[Recording]) -> tuple[float, float]:
    """Where a process dropped its events, or a server was killed, nothing can be measured."""
    start, ends = -math.inf, []
    for process in processes:
        kinds = {event.kind for event in process.events}
        if process.dropped and kinds & {tables.REQUEST, tables.BATCH}:
            start = max(start, process.events[0].start)
        if tables.BATCH in kinds:
            ends.append(max(event.end for event in process.events) + 2 * process.bound_ns)
    is_corrected = all(process.fit for process in processes)
    return (start, max(ends, default=math.inf)) if is_corrected else (-math.inf, math.inf)


def _pairs(
    outer: list[tuple[float, float, int]],
    inner: list[tuple[float, float, int]],
    is_whole: bool,
    slack: float,
) -> Iterator[tuple[tuple[float, float, int], float, int]]:
    """The nth with the nth; if some are missing, each inner one with the one that it is in."""
    if is_whole and len(outer) == len(inner):
        yield from ((each, start, row) for each, (start, _, row) in zip(outer, inner))
        return
    starts = [start for start, _, _ in outer]
    best: dict[int, tuple[float, float, int]] = {}
    for time, _, row in inner:
        after = bisect.bisect_right(starts, time)
        distance, place = min(
            (max(outer[at][0] - time, time - outer[at][1], 0), at)
            for at in (after - 1, after)
            if 0 <= at < len(outer)
        )
        if distance <= slack and (place not in best or distance < best[place][0]):
            best[place] = distance, time, row
    yield from ((outer[place], time, row) for place, (_, time, row) in best.items())


def _requests(processes: list[Recording], skip: int) -> tuple[Requests, ByKey]:
    rows: list[tuple[float, ...]] = []
    sends: ByKey = defaultdict(list)
    for index, process in enumerate(processes):
        games: list[Event] = []  # the last request on each track
        for event, (_, is_kept) in zip(process.events, number(process.events, skip)):
            if event.kind != tables.REQUEST:
                continue
            own = [game for game, last in enumerate(games) if last.thread == event.thread]
            game = next((game for game in own if games[game].end <= event.start), len(games))
            # A thread that keeps several requests in flight has no think time of its own.
            think_start = games[game].end if own == [game] else math.nan
            games[game : game + 1] = [event]
            sends[event.name].append((event.start, event.end, len(rows)))
            rows.append((index, game, 0 if is_kept else -1, think_start, event.start, event.end))
    observer, game_of, episode, think, sent, received = np.array(rows).reshape(-1, 6).T
    requests = Requests(
        observer=observer.astype(int),
        game=game_of.astype(int),
        episode=episode.astype(int),
        batch=np.full(len(rows), -1),
        states=np.ones(len(rows)),
        think_start=think,
        due=sent,
        sent=sent,
        read=np.full(len(rows), np.nan),
        replied=np.full(len(rows), np.nan),
        received=received,
    )
    return requests, sends


def _batches(processes: list[Recording], skip: int) -> tuple[Batches, ByKey]:
    rows: list[tuple[float, ...]] = []
    members: ByKey = defaultdict(list)
    for index, process in enumerate(processes):
        on_device = {e.host_start: e for e in process.events if e.kind == tables.DEVICE_BATCH}
        for event, (_, is_kept) in zip(process.events, number(process.events, skip)):
            if event.kind != tables.BATCH or not is_kept:
                continue
            for key in event.keys:
                members[key].append((event.start, event.end, len(rows)))
            forward, states = on_device.get(event.start, event), event.args.get("states")
            times = (event.start, forward.start, forward.end, max(event.end, forward.end))
            count = len(event.keys)
            rows.append((index, *times, count, states if type(states) is int else count))
    agent, closed, start, end, done, requests, states = np.array(rows).reshape(-1, 7).T
    batches = Batches(
        agent=agent.astype(int),
        first_read=np.full(len(rows), np.nan),
        last_read=np.full(len(rows), np.nan),
        closed=closed,
        gathered=closed,
        submitted=closed,
        awaited=closed,
        read_beside=np.zeros(len(rows)),
        forward_start=start,
        forward_end=end,
        ready=done,
        done=done,
        waited=np.full(len(rows), np.inf),  # all the time between batches
        requests=requests.astype(int),
        states=states.astype(int),
        padded=states.astype(int),
        reason=np.full(len(rows), -1),
    )
    return batches, members
