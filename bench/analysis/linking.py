"""Link recorded requests, receipts and batches by their keys."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bench.analysis.group import Batches, Requests
from bench.analysis.iterations import number
from bench.analysis.recordings import Event, Recording
from bench.timeline import tables

# For each key, a start, an end and the row that it belongs to.
ByKey = dict[str, list[tuple[float, float, int]]]


def link(processes: list[Recording], skip: int) -> tuple[Requests, Batches]:
    requests, sends = _requests(processes, skip)
    batches, members = _batches(processes)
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


def _pairs(
    outer: list[tuple[float, float, int]],
    inner: list[tuple[float, float, int]],
    is_whole: bool,
    slack: float,
) -> Iterator[tuple[tuple[float, float, int], float, int]]:
    """The nth with the nth; if some are missing, each with the first that starts inside it."""
    if is_whole and len(outer) == len(inner):
        yield from ((each, start, row) for each, (start, _, row) in zip(outer, inner))
        return
    at = 0
    for each in outer:
        while at < len(inner) and inner[at][0] < each[0] - slack:
            at += 1
        if at < len(inner) and inner[at][0] <= each[1] + slack:
            yield each, inner[at][0], inner[at][2]
            at += 1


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


def _batches(processes: list[Recording]) -> tuple[Batches, ByKey]:
    rows: list[tuple[float, ...]] = []
    members: ByKey = defaultdict(list)
    for index, process in enumerate(processes):
        on_device = {e.host_start: e for e in process.events if e.kind == tables.DEVICE_BATCH}
        for event in process.events:
            if event.kind != tables.BATCH:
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
