"""Remarks on a point that are no finding: they name no cause, and propose no change."""

from bench.analysis.result import Metrics
from bench.analysis.units import duration, percent
from bench.plan import limits
from bench.plan.settings import Point
from bench.store.curve import Curve


def extrapolated(curves: list[Curve], largest: int) -> list[str]:
    """A note for each simulated device that ran a batch beyond its curve."""
    return [
        f"Batches of up to {largest:,} ran, but the curve of {curve.name} ends at "
        f"{curve.sizes[-1]:,}; their cost is extrapolated."
        for curve in {curve.name: curve for curve in curves}.values()
        if largest > curve.sizes[-1]
    ]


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
