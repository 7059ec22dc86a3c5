"""What `tune` says of its best setting beside the start, a default server, and no server at all."""

from bench.analysis.result import PointResult
from bench.analysis.statistics import Estimate, ratio
from bench.analysis.units import number
from bench.analysis.verdicts.pairs import AS_FAST, on_taking_turns, rate_ratio
from bench.analysis.verdicts.ranking import Budget
from bench.plan.search_space import DEFAULT_SERVER, NO_SERVER, OTHER_QUEUE


def gain(best: PointResult, other: PointResult | None) -> Estimate | None:
    if other is None or other is best:
        return Estimate(1.0, None) if other else None
    return rate_ratio(best, other)


def compared(
    best: PointResult, start: PointResult, rivals: dict[str, PointResult], budget: Budget
) -> list[str]:
    """A sentence for each comparison that has something to say."""
    default, sentences = rivals.get(DEFAULT_SERVER), []
    if not best.settings.served and not best.settings.target:
        sentences.append("It has no server: the model stays in each worker.")
    if default is best:
        sentences.append("That is what a default bench.Server does.")
    elif default:
        sentences.append(f"Beside a default bench.Server, it shows {_differences(best, default)}.")
    if start is best:
        sentences.append("That is the starting setting: no other did better.")
    elif start is not default:
        over_rpc = ", over RPC" if start.settings.transport.startswith("rpc") else ""
        differences = _differences(best, start)
        sentences.append(f"Beside the starting setting{over_rpc}, it shows {differences}.")
    local = rivals.get(NO_SERVER)
    if local and not best.has_wrong_curve and budget.seems_kept(local):
        sentences += _on_no_server(best, local)
    if other := rivals.get(OTHER_QUEUE):
        sentences.append(on_taking_turns(best, other))
    return sentences


def _differences(best: PointResult, other: PointResult) -> str:
    ours, theirs = best.per_repeat, other.per_repeat
    rate = ratio(ours.rate.values, theirs.rate.values)
    p95 = ratio(ours.observer_p95_s.values, theirs.observer_p95_s.values)
    parts = []
    for estimate, what in ((rate, "rate"), (p95, "p95")):
        low, high = estimate.bounds or (estimate.value, estimate.value)
        if low <= 1 <= high:
            parts.append(f"no clear difference in the {what}")
        else:
            parts.append(f"{number(estimate.value)} times the {what}{_spread(estimate)}")
    return " and ".join(parts)


def _spread(estimate: Estimate) -> str:
    return f" ({estimate.describe()})" if estimate.bounds else ""


def _on_no_server(best: PointResult, local: PointResult) -> list[str]:
    times = rate_ratio(local, best)
    low, high = times.bounds or (0, float("inf"))
    if times.value < AS_FAST:
        return []
    opening = "Whether a server pays at all is undecided"
    if low >= AS_FAST and high <= 1 / AS_FAST:
        opening = "A server does not matter here"
    elif low > 1:
        opening = "It is faster to have no server"
    return [
        f"{opening}: a model in each worker (--transport local) runs at {number(times.value)} "
        f"times the best server's rate{_spread(times)}. The setting below is that server's."
    ]
