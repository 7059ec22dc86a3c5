"""Link the requests, receipts and batches of `bench.timeline` by their keys."""

import heapq
import math
from dataclasses import dataclass, replace

import numpy as np

from bench.analysis.read.events import Batches, Requests, rows_by
from bench.analysis.read.key_matching import Keyed, Matcher
from bench.analysis.read.recorded_columns import kept_by
from bench.analysis.read.recordings import Recording
from bench.analysis.result import Unpaired
from bench.store import tables


@dataclass(frozen=True)
class Paired:
    requests: Requests
    batches: Batches
    unpaired: Unpaired
    outlives_servers: bool  # whether requests went on after every server's last event


def pair(processes: list[Recording], skip: int) -> Paired:
    requests, sends = _requests(processes, skip)
    # If there are requests, `--skip` applies only to them, since each still needs its batch.
    batches, members, batch_of = _batches(processes, 0 if len(requests) else skip)
    start, end = _recorded_by_all(processes)
    requests.episode[(requests.sent < start) | (requests.sent > end)] = -1
    receipts, matcher = _receipts(processes), Matcher(processes)

    member = matcher.match(sends, members)
    is_served = member >= 0
    served_by = requests.batch[is_served] = batch_of[member[is_served]]
    # A request that does not say how many states it has gets an equal part of its batch's.
    shares = np.ones(len(requests))
    shares[is_served] = batches.states[served_by] / batches.requests[served_by]
    np.copyto(requests.states, shares, where=requests.states == 0)
    del shares

    receipt = matcher.match(sends, replace(receipts, end=receipts.start))
    is_read = receipt >= 0
    requests.read[is_read] = receipts.start[receipt[is_read]]
    # A receipt that was stamped only during its batch says nothing of when the request came.
    requests.read[requests.read > np.append(batches.closed, np.nan)[requests.batch]] = np.nan

    member_of_receipt = matcher.match(receipts, members)
    # Where the request was recorded too, it knows its batch better than the receipt does.
    member_of_receipt[receipt[is_read]] = np.where(np.isnan(requests.read), -1, member)[is_read]
    is_run = member_of_receipt >= 0
    np.fmin.at(batches.first_read, batch_of[member_of_receipt[is_run]], receipts.start[is_run])

    unpaired = Unpaired(
        requests=int(((requests.episode >= 0) & ~is_served).sum()) if len(batches) else 0,
        receipts=int((~is_run).sum()) if len(batches) and (len(requests) or not skip) else 0,
        batch_keys=len(members) - int(is_served.sum()) if len(requests) else 0,
    )
    return Paired(requests, batches, unpaired, bool((requests.sent > end).any()))


def _recorded_by_all(processes: list[Recording]) -> tuple[float, float]:
    """The time that can be measured: after any dropped events, and while a server recorded."""
    start, ends = -math.inf, []
    for process in processes:
        events = process.columns
        if process.dropped and len(events.rows(tables.REQUEST, tables.BATCH)):
            start = max(start, events.start[0])
        if len(events.rows(tables.BATCH)):
            ends.append(events.end.max() + 2 * process.bound_ns)
    is_corrected = all(process.fit for process in processes)
    return (start, max(ends, default=math.inf)) if is_corrected else (-math.inf, math.inf)


def _receipts(processes: list[Recording]) -> Keyed:
    """All receipts, each as an interval that lasts until the next receipt of its key."""
    parts = []
    for index, process in enumerate(processes):
        events = process.columns
        rows = events.rows(tables.RECEIVED)
        parts.append(
            {
                "key": events.key[rows],
                "start": events.start[rows],
                "end": np.full(len(rows), np.inf),
                "process": np.full(len(rows), index, np.int32),
            }
        )
    receipts = Keyed.join(parts)
    order = np.lexsort((receipts.start, receipts.key))
    has_next = np.diff(receipts.key[order]) == 0
    receipts.end[order[:-1][has_next]] = receipts.start[order[1:][has_next]]
    return receipts


def _requests(processes: list[Recording], skip: int) -> tuple[Requests, Keyed]:
    parts = []
    for index, process in enumerate(processes):
        events = process.columns
        rows = events.rows(tables.REQUEST)
        sent, received = events.start[rows], events.end[rows]
        game, think_start = _games(events.thread[rows], sent, received)
        episode = np.where(kept_by(skip, events)[rows], 0, -1)
        observer = np.full(len(rows), index)
        about = (events.key[rows], events.states[rows], observer, game, episode)
        parts.append((*about, think_start, sent, received))
    columns = map(np.concatenate, zip(*parts))
    key, states, observer, game, episode, think_start, sent, received = columns
    requests = Requests(
        observer=observer,
        game=game,
        episode=episode,
        batch=np.full(len(key), -1),
        states=states.astype(float),
        think_start=think_start,
        due=sent,
        sent=sent,
        read=np.full(len(key), np.nan),
        replied=np.broadcast_to(np.nan, len(key)),
        received=received,
    )
    return requests, Keyed(key, sent, received, observer)


def _games(
    thread: np.ndarray, sent: np.ndarray, received: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each request's track, and when its thinking began. Overlapping requests get two tracks."""
    game, think_start, games = np.zeros(len(sent), int), np.full(len(sent), np.nan), 0
    for _, rows in rows_by(thread):
        overlaps = np.flatnonzero(sent[rows[1:]] < received[rows[:-1]])
        # A thread that keeps several requests in flight has no think time of its own.
        in_turn = rows[: overlaps[0] + 1] if len(overlaps) else rows
        think_start[in_turn[1:]] = received[in_turn[:-1]]
        game[rows] = games
        if len(overlaps):
            game[rows] += _tracks(sent[rows].tolist(), received[rows].tolist())
        games = game[rows].max() + 1
    return game, think_start


def _tracks(starts: list[float], ends: list[float]) -> list[int]:
    free_from: list[tuple[float, int]] = []
    tracks = []
    for start, end in zip(starts, ends):
        is_free = free_from and free_from[0][0] <= start
        tracks.append(heapq.heappop(free_from)[1] if is_free else len(free_from))
        heapq.heappush(free_from, (end, tracks[-1]))
    return tracks


def _batches(processes: list[Recording], skip: int) -> tuple[Batches, Keyed, np.ndarray]:
    """The batches, a row for each of their keys, and the batch of each such row."""
    parts, keys = [], []
    for index, process in enumerate(processes):
        events = process.columns
        rows = np.flatnonzero((events.kind == tables.BATCH) & kept_by(skip, events))
        forward = events.timed_on_device(rows, tables.DEVICE_BATCH)
        counts = events.requests[rows].astype(int)
        done = np.maximum(events.end[rows], events.end[forward])
        times = (events.start[rows], events.start[forward], events.end[forward], done)
        parts.append((np.full(len(rows), index), *times, counts, events.states[rows].astype(int)))
        firsts = np.repeat(events.key[rows] - (np.cumsum(counts) - counts), counts)
        keys.append(process.vocabulary.batch_keys[firsts + np.arange(counts.sum())])
    agent, closed, start, end, done, requests, states = map(np.concatenate, zip(*parts))
    batches = Batches(
        agent=agent,
        first_read=np.full(len(agent), np.nan),
        last_read=np.broadcast_to(np.nan, len(agent)),
        closed=closed,
        gathered=closed,
        submitted=closed,
        awaited=closed,
        read_during_forward=np.broadcast_to(0.0, len(agent)),
        forward_start=start,
        forward_end=end,
        ready=done,
        done=done,
        waited=np.broadcast_to(np.inf, len(agent)),  # all the time between batches
        requests=requests,
        states=states,
        padded=states,
        reason=np.broadcast_to(np.int8(-1), len(agent)),
        model=np.broadcast_to(np.int8(0), len(agent)),
        version=np.broadcast_to(np.int8(0), len(agent)),
    )
    batch_of = np.repeat(np.arange(len(agent)), requests)
    at = closed[batch_of]
    return batches, Keyed(np.concatenate(keys), at, at, agent[batch_of]), batch_of
