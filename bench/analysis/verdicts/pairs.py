"""Compare two set-ups' rates, in words that claim no more than the repeats show."""

import math

from bench.analysis.result import PointResult
from bench.analysis.statistics import Estimate, ratio
from bench.analysis.units import number

AS_FAST = 0.9  # of another rate
NO_MATTER = 1.15  # times; a difference that is surely within this is none


def rate_ratio(one: PointResult, other: PointResult) -> Estimate:
    return ratio(one.per_repeat.rate.values, other.per_repeat.rate.values)


def is_no_slower(times: Estimate) -> bool:
    return times.value >= AS_FAST and (times.bounds or (0, 0))[0] >= 1 / NO_MATTER


def on_taking_turns(one: PointResult, other: PointResult) -> str:
    """The two differ only in that."""
    at_once, in_turns = sorted((one, other), key=lambda result: result.settings.takes_turns)
    assert at_once.learner
    times, outcome = rate_ratio(in_turns, at_once), "Whether taking turns costs rate is undecided"
    if is_no_slower(times):
        outcome = "Taking turns costs little"
    elif (times.bounds or (0, math.inf))[1] < 1:
        outcome = "Taking turns is slower"
    return (
        f"{outcome}: --train_queue 0 has no lag, and gives {number(times.value)} times "
        f"({times.describe()}) the rate of --train_queue {at_once.settings.train_queue}, whose lag "
        f"is {at_once.learner.lag.mean:.1f}."
    )
