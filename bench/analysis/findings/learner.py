"""Findings about a learner that holds its workers back: a run's, or one in a user's program."""

import math

from bench.analysis.findings.evidence import (
    WORTH,
    RecordingEvidence,
    RunEvidence,
    cores_are_full,
)
from bench.analysis.findings.notes import is_queue_filling
from bench.analysis.metrics.learner import ALWAYS_BUSY
from bench.analysis.result import Changes, Finding, LearnerMetrics
from bench.analysis.units import duration, number, percent
from bench.plan.changes import as_flags
from bench.plan.settings import Point

_LARGER_PART = 0.5  # of a round, or of the time that workers are blocked
_NOTABLE = 0.15  # of a process's time
_SPARE = 1.5  # times the workers that would just keep the learner fed
_LARGER_BATCH = 4  # times


def learner_bound(evidence: RunEvidence) -> Finding | None:
    learner, time = evidence.metrics.learner, evidence.metrics.observer_time
    if not (learner and time):
        return None
    if evidence.point.takes_turns:
        if learner.busy_share < _LARGER_PART:
            return None
        return Finding("learner_bound", *_on_taking_turns(evidence, learner))
    if learner.busy_share < ALWAYS_BUSY:
        return None
    rising = ", and still rising" if is_queue_filling(evidence.metrics, evidence.point) else ""
    text = (
        f"The learner limits the rate: it is busy for {percent(learner.busy_share)} of the time, "
        f"with {number(learner.trained_per_s)} states/s, and the observers are blocked for "
        f"{percent(time.blocked)} of theirs. The mean policy lag is {learner.lag.mean:.1f} "
        f"versions{rising}. More workers would not raise the rate."
    )
    if learner.device == "cpu" and cores_are_full(evidence.metrics):
        text += " The learner shares full cores with them, so it needs more cores, or less work."
    else:
        text += " Only cheaper training or a faster device for it would."
    changes, gains = _less_for_the_same_rate(evidence, learner, time.blocked)
    if changes and evidence.may_propose(changes):
        text += f" {gains}: try {as_flags(changes)}, which should keep the rate."
        return Finding("learner_bound", text, changes)
    return Finding("learner_bound", f"{text} {gains}." if gains and evidence.is_tuned else text)


def _less_for_the_same_rate(
    evidence: RunEvidence, learner: LearnerMetrics, blocked: float
) -> tuple[Changes, str]:
    """Fewer workers and a shorter queue, as far as the learner stays fed, and that in words."""
    point, changes, gains = evidence.point, Changes(), []
    # The share of their time that they need. While the queue still fills, they play more than that.
    playing = (1 - blocked) * learner.trained_per_s / (evidence.metrics.states_per_s or math.inf)
    if playing * _SPARE >= 1 and point.train_queue <= Point.train_queue:
        return {}, ""
    needed = max(math.ceil(point.observers * playing * _SPARE), point.agents)
    if needed < point.observers:
        changes |= evidence.with_observers(needed)
        gains.append(f"fewer workers would do (about {needed})")
    if point.train_queue > 1 and learner.lag.mean > WORTH:
        changes["train_queue"] = 1
        gains.append("a shorter queue would lower the lag")
    return changes, ", and ".join(gains).capitalize()


def taking_turns_with_learner(evidence: RunEvidence) -> Finding | None:
    """For rounds in which playing is the larger part, but training costs much too."""
    learner = evidence.metrics.learner
    if learner and evidence.point.takes_turns and learner.busy_share < _LARGER_PART:
        text, changes = _on_taking_turns(evidence, learner)
        return Finding("waiting_for_steps", text, changes) if changes else None
    return None


def _on_taking_turns(evidence: RunEvidence, learner: LearnerMetrics) -> tuple[str, Changes]:
    share = learner.busy_share
    text = (
        f"The observers and the learner take turns, so a round costs the sum of both: "
        f"{duration(learner.step_s)} of training ({percent(share)}), and "
        f"{duration(learner.step_s / share - learner.step_s)} of playing and publishing."
    )
    changes = Changes(train_queue=1)
    if _gain_of_both_at_once(evidence, learner) < WORTH:
        cheaper = "Only cheaper training or a faster device for it would raise the rate much."
        return f"{text} Training while they play would gain little. {cheaper}", {}
    if not evidence.may_propose(changes):
        return text, {}
    remedy = f"Try {as_flags(changes)}, which should raise the rate, at a policy lag of up to 1."
    return f"{text} If your algorithm allows it, train while they play. {remedy}", changes


def turns_cost_most(evidence: RunEvidence) -> bool:
    """Whether to train while the observers play would gain more than the point's remedy."""
    learner, remedy = evidence.metrics.learner, evidence.remedy
    if not (learner and remedy and evidence.point.takes_turns):
        return False
    return _gain_of_both_at_once(evidence, learner) > remedy.gain.rate


def _gain_of_both_at_once(evidence: RunEvidence, learner: LearnerMetrics) -> float:
    share, cpu = learner.busy_share, evidence.metrics.cpu
    gain = 1 / max(share, 1 - share)
    if cpu:  # both at once need as much of the cores as before, in less time
        gain = min(gain, cpu.cores / max(cpu.used, 0.01))
    if learner.device and learner.device.startswith("cuda"):
        time = evidence.metrics.agent_time
        shares_gpu = learner.device in (evidence.metrics.resolved.device or "").split("+")
        gain = min(gain, 1 / (share + time.forward)) if time and shares_gpu else gain
    return gain


def frequent_updates(evidence: RunEvidence) -> Finding | None:
    learner, batch = evidence.metrics.learner, evidence.point.train_batch
    if not (learner and batch and learner.update_share >= _NOTABLE):
        return None
    text = (
        f"The model pauses for {duration(learner.update_pause_s)} to load each version of the "
        f"weights, which is up to {percent(min(learner.update_share, 1))} of its time."
    )
    changes = Changes(train_batch=batch * _LARGER_BATCH)
    if not evidence.may_propose(changes):
        return Finding("frequent_updates", text)
    return Finding(
        "frequent_updates", f"{text} Publish less often: try {as_flags(changes)}.", changes
    )


def workers_blocked(evidence: RecordingEvidence) -> Finding | None:
    time, span, age = evidence.metrics.observer_time, evidence.blocked_by, evidence.weights_age_s
    if not time or time.blocked < _NOTABLE:
        return None
    text = f"The workers are blocked for {percent(time.blocked)} of their time"
    if not span or span.share < _LARGER_PART:
        if time.blocked < max(time.thinking, time.awaiting_reply):
            return None
        return Finding(
            "workers_blocked",
            f"{text}, in spans with idle=True, and mostly while no recorded span runs. What "
            "they wait for limits the rate. Record its work with `timeline.span`, to see it here.",
        )
    text += (
        f", and for {percent(span.share)} of that, {span.process} is busy, most of all in "
        f"`{span.name}`. "
    )
    code = "learner_bound"
    if span.busy_share >= ALWAYS_BUSY:
        text += (
            "That work limits the rate, so more workers would only be blocked for longer, and "
            "fewer may do. Make it cheaper, or give it more cores or a device of its own."
        )
    else:
        code = "learner_bound" if time.blocked >= _LARGER_PART else "waiting_for_steps"
        text += (
            f"It is busy for only {percent(span.busy_share)} of its own time, so they take turns. "
            "Make that work cheaper, or if your algorithm allows it, do it while they play."
        )
    if age and code == "learner_bound":
        text += (
            f" The weights behind a reply were published {duration(age.p50)} earlier at p50, and "
            f"{duration(age.p95)} at p95."
        )
    return Finding(code, text)
