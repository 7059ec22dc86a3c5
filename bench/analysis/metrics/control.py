"""The starved ticks of robots, and the age of their actions."""

import itertools
from statistics import fmean

import numpy as np
from msgspec import structs

from bench.analysis.read.events import Events, RobotLog
from bench.analysis.result import ControlMetrics
from bench.analysis.statistics import summary

_MOST_AGES = 4_000_000  # past this many actions, those of every nth chunk stand for all
_QUARTERS, _NOTABLE_GROWTH = 4, 0.1


def summarise_control(events: Events, log: RobotLog) -> ControlMetrics:
    chunks, (start, end) = log.chunks, events.window
    # Counted from a chunk's first tick: the first inside the window, and the one past the last.
    low, high = (
        np.ceil((at - chunks.first_tick) / log.tick_ns).clip(0, chunks.ticks).astype(np.int64)
        for at in (start, end)
    )
    played = (np.minimum(high, chunks.actions) - low).clip(0)
    ticks, starved = high - low, high - low - played
    is_new = (np.diff(chunks.game, prepend=-1) != 0) | (np.diff(chunks.observer, prepend=-1) != 0)
    robot = np.cumsum(is_new) - 1
    own_ticks, own_starved = np.bincount(robot, ticks), np.bincount(robot, starved)
    shares = own_starved[own_ticks > 0] / own_ticks[own_ticks > 0]
    # A robot whose first request had no reply for the whole window never moved at all.
    was_waiting = (chunks.observed[is_new] <= start) & (chunks.first_tick[is_new] >= end)
    stuck = int(was_waiting.sum()) + log.count - len(own_ticks)
    stuck_ticks = stuck * (end - start) / log.tick_ns
    # A reply that we held up starves the end of the chunk before it.
    lost = np.where(np.roll(is_new, -1), 0, np.roll(chunks.ticks_lost, -1))
    return ControlMetrics(
        robots=log.count,
        starved_share=float((starved.sum() + stuck_ticks) / max(ticks.sum() + stuck_ticks, 1)),
        worst_starved_share=1.0 if stuck else float(shares.max(initial=0)),
        action_age_s=summary(_ages_ns(log, low, played) / 1e9),
        late_s=summary(chunks.late[events.inside(chunks.observed)] / 1e9),
        starved_by_us=float(np.minimum(starved, lost).sum() / max(starved.sum(), 1)),
        fastest_reply_s=float((events.requests.received - events.requests.sent).min() / 1e9),
        backlog_growth_s=_growth_ns(events, log.tick_ns) / 1e9,
    )


def over_repeats(middle: ControlMetrics, repeats: list[ControlMetrics]) -> ControlMetrics:
    """Starvation in one repeat must show, whichever repeat is the median."""
    worst = max(repeats, key=lambda each: each.worst_starved_share)
    return structs.replace(
        middle,
        starved_share=fmean(each.starved_share for each in repeats),
        worst_starved_share=worst.worst_starved_share,
        starved_by_us=worst.starved_by_us,
        backlog_growth_s=max(each.backlog_growth_s for each in repeats),
    )


def _ages_ns(log: RobotLog, low: np.ndarray, played: np.ndarray) -> np.ndarray:
    rows = slice(None, None, int(played.sum()) // _MOST_AGES + 1)
    first = (log.chunks.first_tick - log.chunks.observed + low * log.tick_ns)[rows]
    counts = played[rows]
    positions = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    return np.asarray(np.repeat(first, counts) + positions * log.tick_ns)


def _growth_ns(events: Events, tick_ns: float) -> float:
    """By how much the latency rose through the window, if it did so steadily and notably."""
    requests = events.requests.take(events.measured)
    latency = (requests.received - requests.due)[np.argsort(requests.sent)]
    if len(latency) < 2 * _QUARTERS:
        return 0.0
    medians = [float(np.median(part)) for part in np.array_split(latency, _QUARTERS)]
    growth = medians[-1] - medians[0]
    is_steady = all(earlier < later for earlier, later in itertools.pairwise(medians))
    return growth if is_steady and growth > max(tick_ns, _NOTABLE_GROWTH * medians[0]) else 0.0
