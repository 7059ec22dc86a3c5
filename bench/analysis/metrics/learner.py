"""A learner's rate, the policy lag, and what training does to serving."""

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.metrics.stages import by_observer
from bench.analysis.read.events import Events, Training
from bench.analysis.result import Lag, LearnerMetrics
from bench.analysis.statistics import summary

ALWAYS_BUSY = 0.9  # of the time of a learner, the devices or the observers; then they set the rate


def summarise_learner(events: Events) -> LearnerMetrics | None:
    training, (start, end) = events.training, events.window
    if not (training and events.whole_steps):
        return None
    steps, requests = training.steps, events.requests
    is_inside = (steps.end > start) & (steps.end <= end)
    busy = Intervals(steps.start, steps.end).within(start, end)
    pauses_ns = [
        (each.updates[1] - each.updates[0])[events.inside(each.updates[1])]
        for each in events.processes
        if each.updates
    ]
    pauses = summary(np.concatenate([[], *pauses_ns]) / 1e9)
    sent, received = requests.sent[events.measured], requests.received[events.measured]
    meets_a_step = busy.meets(sent, received)
    during, otherwise = (summary((received - sent)[m] / 1e9) for m in (meets_a_step, ~meets_a_step))
    trained, busy_share = steps.states[is_inside].sum(), busy.total / (end - start)
    most_per_s = float(trained / max((steps.end - steps.start)[is_inside].sum(), 1) * 1e9)
    if busy_share < ALWAYS_BUSY:
        # It trains on all that is played. A few steps would measure that only to the nearest batch.
        played = requests.states[(requests.received > start) & (requests.received <= end)].sum()
        most = most_per_s * (end - start) / 1e9
        trained, busy_share = min(played, most), min(float(played / most), 1.0)
    return LearnerMetrics(
        trained_per_s=float(trained / (end - start) * 1e9),
        busy_share=busy_share,
        lag=_lag(events, training, is_inside),
        update_pause_s=pauses.mean if pauses else None,
        p95_training_s=during.p95 if during else None,
        p95_otherwise_s=otherwise.p95 if otherwise else None,
        steps=int(is_inside.sum()),
        step_s=float((steps.end - steps.start)[is_inside].mean() / 1e9),
        most_per_s=most_per_s,
        device=training.device,
    )


def _lag(events: Events, training: Training, is_inside: np.ndarray) -> Lag:
    """Over the states of the window's steps.

    The learner takes states in the order of its rollouts. Along that line, the lag changes only
    where a step or a request begins.
    """
    requests, version = events.requests, events.of_batch(events.batches.version)
    rollout_starts = np.cumsum(training.rollout_states) - training.rollout_states
    starts, versions = [], []
    for observer, rows in by_observer(events):
        own = np.flatnonzero(training.rollout_observers == observer)
        rows = rows[np.argsort(requests.received[rows], kind="stable")]
        before = np.cumsum(requests.states[rows]) - requests.states[rows]
        own_starts = np.append(0, np.cumsum(training.rollout_states[own]))
        rollout = np.searchsorted(own_starts, before, side="right") - 1
        is_handed_over = rollout < len(own)
        rollout = rollout[is_handed_over]
        starts.append(rollout_starts[own[rollout]] + before[is_handed_over] - own_starts[rollout])
        versions.append(version[rows[is_handed_over]])
    order = np.argsort(np.concatenate(starts))
    request_starts, played_by = np.concatenate(starts)[order], np.concatenate(versions)[order]
    step_starts = np.append(0, np.cumsum(training.steps.states))
    cuts = np.union1d(request_starts[request_starts < step_starts[-1]], step_starts)
    step = np.searchsorted(step_starts, cuts[:-1], side="right") - 1
    lags = step - played_by[np.searchsorted(request_starts, cuts[:-1], side="right") - 1]
    lags, states = lags[is_inside[step]], np.diff(cuts)[is_inside[step]]
    rising = np.argsort(lags)
    p95 = lags[rising[np.searchsorted(np.cumsum(states[rising]), 0.95 * states.sum())]]
    return Lag(float(np.average(lags, weights=states)), int(p95), int(lags.max()))
