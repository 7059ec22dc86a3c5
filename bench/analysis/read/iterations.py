"""A recorded loop: which iteration each event is in, and which events `--skip` keeps."""

import numpy as np

from bench.analysis.read.recorded_columns import ON_DEVICE, Recorded


def iterations_of(events: Recorded) -> np.ndarray:
    """An event that names none is in the one last named. Before the first, that is -1."""
    # A device runs behind its host, so its events say nothing of those that follow.
    names_one = (events.iteration >= 0) & ~np.isin(events.kind, ON_DEVICE)
    last_naming = np.maximum.accumulate(np.where(names_one, np.arange(len(events)), -1))
    inherited = np.where(last_naming >= 0, events.iteration[last_naming], -1)
    return np.where(events.iteration >= 0, events.iteration, inherited)


def kept_by(skip: int, events: Recorded) -> np.ndarray:
    """If no event names an iteration, `skip` leaves out the first events of each name."""
    if not skip:
        return np.ones(len(events), bool)
    named = events.iteration[events.iteration >= 0]
    if not len(named):
        return rank_within(events.name.astype(np.int64) * 256 + events.kind) >= skip
    distinct, firsts = np.unique(named, return_index=True)
    return np.isin(iterations_of(events), distinct[np.argsort(firsts)][skip:])


def rank_within(groups: np.ndarray) -> np.ndarray:
    """For each row, how many rows of its group come before it."""
    order = np.argsort(groups, kind="stable")
    ordered = groups[order]
    ranks = np.empty(len(groups), np.int64)
    ranks[order] = np.arange(len(groups)) - np.searchsorted(ordered, ordered)
    return ranks
