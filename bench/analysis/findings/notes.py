"""Notes and warnings about a point. Unlike findings, they propose no change of its settings."""

import re

from bench.analysis.result import Metrics, Resolved
from bench.analysis.units import duration, percent
from bench.plan import limits
from bench.plan.settings import Point
from bench.store.curve import Curve

_NEVER_IDLE = 0.97  # of a learner's time


def extrapolated(curves: list[Curve], largest: int) -> list[str]:
    """A note for each simulated device that ran a batch beyond its curve."""
    return [
        f"Batches of up to {largest:,} ran, but the curve of {curve.name} ends at "
        f"{curve.sizes[-1]:,}; their cost is extrapolated."
        for curve in {curve.name: curve for curve in curves}.values()
        if largest > curve.sizes[-1]
    ]


def cut_short(number: int, point: Point, repeats: list[Metrics]) -> tuple[str, ...]:
    """A warning for each part of that point's load which the limit of requests ended early."""
    limit = f"the limit of {limits.RECORDED_REQUESTS:,} recorded requests"
    if point.observers > 1:
        limit = f"one observer's share of {limit}"

    def in_repeats(count: int) -> str:
        return f" in {count} of {len(repeats)} repeats" if len(repeats) > 1 else ""

    warnings = []
    if count := sum("warm_up" in each.cut_short for each in repeats):
        warnings.append(
            f"The warm-up of point {number} was cut short{in_repeats(count)}, because it used half "
            f"of {limit}. The window started then, and not after {point.warmup_s:g} s."
        )
    if windows_s := [each.window_s for each in repeats if "window" in each.cut_short]:
        lengths = " to ".join(dict.fromkeys(map(duration, (min(windows_s), max(windows_s)))))
        warnings.append(
            f"The window of point {number} was cut short{in_repeats(len(windows_s))}, after "
            f"{lengths}, because the load reached {limit}. The figures are of that window. To "
            "measure for longer, add --repeats."
        )
    return tuple(warnings)


def is_queue_filling(metrics: Metrics, point: Point) -> bool:
    """Whether a learner that never idles had yet to fall as far behind as its queue allows."""
    learner = metrics.learner
    if not learner or point.takes_turns or learner.busy_share < _NEVER_IDLE:
        return False
    is_ahead = (metrics.states_per_s or 0) > learner.trained_per_s / _NEVER_IDLE
    return is_ahead and learner.lag.mean < point.train_queue - 1


def queue_filling(number: int, point: Point, metrics: Metrics) -> list[str]:
    text = (
        f"At point {number} the learner's queue was still filling. In a longer run, the lag rises "
        f"to {point.train_queue}, and the observers slow down to the trained rate. To measure "
        "that, raise --warmup_s."
    )
    return [text] if is_queue_filling(metrics, point) else []


def remarks_on_the_model(point: Point, repeats: list[Metrics]) -> list[str]:
    notes, resolved = [], repeats[0].resolved
    cold = [(each.first_calls, each.window_s) for each in repeats if each.first_calls]
    if cold:
        calls, window_s = max(cold, key=lambda entry: entry[0].time_s)
        notes.append(
            f"Not every batch size could be warmed within {limits.WARMING_S} s, so {calls.count:,} "
            "first call(s) at a new size fell into the window. They took "
            f"{duration(calls.time_s)}, {percent(calls.time_s / window_s)} of it."
        )
    if len(names := dict.fromkeys(str(each.resolved.device_name) for each in repeats)) > 1:
        notes.append(
            f"The repeats ran on different devices, {' and '.join(names)}; do not pool them."
        )
    gpus = [agent.gpu for agent in repeats[0].per_agent or [] if agent.gpu]
    if any(gpu.utilisation_percent is None and gpu.power_w is None for gpu in gpus):
        notes.append(
            "The GPU's utilisation and power are unknown. NVML gives them a second late, and not "
            "at all for a MIG slice; try --warmup_s 1."
        )
    if point.precision == "tf32" and not resolved.on_cuda:
        notes.append("--precision tf32 changes nothing without a GPU.")
    if point.compile != "none" and resolved.simulated:
        notes.append("--compile changes nothing on a simulated device; its curve sets the cost.")
    return notes


def wrong_curves(curves: list[Curve], ran: Resolved) -> tuple[str, ...]:
    """A warning for each curve that is known to be another model's."""
    warnings = []
    for curve in curves:
        compared = [
            ("states of", _shapes(curve.state), _shapes(ran.state)),
            ("replies of", _shapes(curve.reply), _shapes(ran.reply)),
            ("parameters:", _count(curve.parameters), _count(ran.parameters)),
        ]
        differences = [
            f"{what} {theirs} against {ours}"
            for what, theirs, ours in compared
            if theirs and ours and theirs != ours
        ]
        if differences:
            warnings.append(
                f"The curve of {curve.name} is another model's ({'; '.join(differences)} here), so "
                "these figures do not describe this model on that device."
            )
    return tuple(dict.fromkeys(warnings))


def _shapes(layout: str | None) -> str:
    """Without names and dtypes, which change little of a model's cost."""
    found = re.findall(r"\[[\d, ]*\]", layout or "")
    return ", ".join("[" + ", ".join(re.findall(r"\d+", shape)) + "]" for shape in found)


def _count(parameters: int | None) -> str:
    return "" if parameters is None else f"{parameters:,}"
