"""What a saved group holds of its learner, and the window of whole steps that follows from it."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.analysis.read.agent_log import Correct
from bench.analysis.read.events import Events, Steps, Training
from bench.errors import Damaged
from bench.plan import limits
from bench.plan.settings import Point
from bench.store.archive import Archive
from bench.store.headers import GroupHeader


def read_training(
    group: Archive[GroupHeader], point: Point, correct: Correct, path: Path
) -> Training:
    group.require(["learner/steps", "learner/rollouts"], path)
    table, rollouts = group.tables["learner/steps"], group.tables["learner/rollouts"]
    times = [correct(table[name]) for name in ("start", "trained", "end")]
    is_known = (rollouts["observer"] >= 0) & (rollouts["observer"] < point.observers)
    is_sound = is_known.all() and (table["states"] > 0).all() and (np.diff(times[2]) > 0).all()
    if not (is_sound and table["states"].sum() <= rollouts["states"].sum()):
        raise Damaged(path, "its learner's steps do not fit what the observers played")
    first_observer = list(point.roles).index(point.observer_names[0])
    return Training(
        steps=Steps(times[0], times[1], times[2], table["states"]),
        rollout_observers=first_observer + rollouts["observer"],
        rollout_states=rollouts["states"],
        device=group.header.processes["learner"].device or None,
    )


def in_whole_steps(events: Events, point: Point, stop_ns: float) -> Events:
    """Move the window to the ends of two steps, and measure all requests between them.

    Observers play in bursts while a learner holds them back, so any other window would hold more
    than its share of the bursts, or of the pauses.
    """
    assert events.training
    ends = events.training.steps.end
    # The coordinator waited for this many, so they count whatever the clocks' error.
    last = min(point.steps_to_settle + limits.FEWEST_STEPS, len(ends)) - 1
    last = max(last, int(np.searchsorted(ends, stop_ns)) - 1)
    first = max(int(np.searchsorted(ends, events.window[0])), point.steps_to_settle - 1)
    start, end = float(ends[max(min(first, last - limits.FEWEST_STEPS), 0)]), float(ends[last])
    requests = events.requests
    is_inside = (requests.sent >= start) & (requests.sent <= end)
    if not (is_inside & (requests.received <= end)).any():  # one request can feed many steps
        start, end = float(requests.sent.min()), max(end, float(requests.received.max()))
        is_inside[:] = True
    requests = replace(requests, episode=np.where(is_inside, np.maximum(requests.episode, 0), -1))
    return replace(events, requests=requests, whole_steps=(start, end))
