"""What `tune` says below its verdict: what limits the best setting, or why it misses."""

from bench.analysis.findings.catalogue import WARNINGS, without_repetition
from bench.analysis.findings.target import OF_A_SWEEP
from bench.analysis.result import PointResult
from bench.analysis.units import duration, number, percent
from bench.analysis.verdicts.ranking import Budget
from bench.plan.search_space import Space
from bench.plan.values import to_text
from bench.store.curve import Curve

LOAD_SETTINGS = ("rate", "in_flight", "observers", "world_size")
_CLEARLY_FASTER = 1.1
_THIN_MARGIN = 0.9  # of the budget


def what_limits(best: PointResult, trials: list[PointResult], budget: Budget, space: Space) -> str:
    across = [each for trial in trials for each in trial.findings if each.code in OF_A_SWEEP]
    causes = (each for each in across + best.findings if each.code not in WARNINGS)
    cause = next((each for each in causes if each.code != "sweep_the_load"), None)
    parts = [cause.text] if cause else []
    faster = [
        each
        for each in trials
        if each.rate >= _CLEARLY_FASTER * best.rate
        and each.settings != best.settings
        and budget.is_steady(each)
        and not budget.seems_kept(each)
    ]
    if faster:
        nearest = min(faster, key=budget.use)
        parts.append(
            f"The budget costs some rate: trial {nearest.point} ran "
            f"{number(nearest.rate)} {nearest.rate_unit}, at {number(budget.use(nearest))} times "
            "the latency allowed."
        )
    for name in LOAD_SETTINGS:
        values = [getattr(point, name) for point in space.given]
        if name in space.listed and getattr(best.settings, name) == max(values):
            parts.append(f"--{name} {to_text(max(values))} is the most that you listed.")
    return " ".join(parts)


def why_it_misses(nearest: PointResult, budget: Budget, space: Space, curve: Curve | None) -> str:
    """`curve` is the model's cost at each batch size, as far as that is known."""
    if not budget.is_steady(nearest):
        cause = nearest.finding("overloaded", "emulation_late", "failed_requests")
        return cause.text if cause else ""
    if budget.seems_kept(nearest):
        return "Its latency is so near the budget that some repeats go over it."
    if nearest.target:
        is_lightest = nearest.settings.observers * nearest.settings.in_flight == 1
        if is_lightest:
            return "The target takes that long even for one request at a time."
        return "To see whether a lighter load keeps the budget, list lower values of it."
    least_s = curve.cost_us(nearest.settings.fewest_states) / 1e6 if curve else 0
    if least_s >= min(budget.limits_s.values()):
        return (
            f"The model alone takes {duration(least_s)}, even for the smallest batch. Only a "
            "cheaper model or a faster device would help."
        )
    if stalled := nearest.finding("stalls"):
        return stalled.text
    means = nearest.stages_s.means()
    shares = {
        "queueing": means["queue"] + means.get("backlog", 0) + means.get("unread", 0),
        "in the model": means["forward"],
    }
    shares["in transit and copies"] = sum(means.values()) - sum(shares.values())
    spent = ", ".join(f"{duration(seconds)} {where}" for where, seconds in shares.items())
    return f"The mean request spends {spent}. {_remedy(nearest, shares, space)}"


def _remedy(nearest: PointResult, shares: dict[str, float], space: Space) -> str:
    point, time = nearest.settings, nearest.agent_time
    if max(shares, key=shares.__getitem__) == "in transit and copies":
        return "Only a faster transport, smaller states or more cores would lower that."
    is_wait_fixed = point.fixed_wait_ms and "max_wait_ms" not in space.free
    if time and (time.filling or 0) > time.forward and is_wait_fixed:
        return (
            f"Batches wait for up to --max_wait_ms {point.fixed_wait_ms:g}; leave that flag out, "
            "so that it is searched."
        )
    busy = f"The model runs for {percent(time.forward)} of the time. " if time else ""
    flag = "rate" if point.rate else "in_flight" if point.in_flight > 1 else "observers"
    if getattr(point, flag) == 1:
        return f"{busy}Only a cheaper model or a faster device would help."
    return f"{busy}To see whether a lighter load keeps the budget, list lower values of --{flag}."


def cautions(
    best: PointResult, trials: list[PointResult], budget: Budget, space: Space
) -> list[str]:
    codes = (
        "failed_requests",
        "generator_bound",
        "short_run",
        "machine_busy",
        "cpu_saturated",
        "repeats_disagree",
        "emulation_late",
        "emulation_uneven",
    )
    found = [each.text for each in without_repetition(best.findings) if each.code in codes]
    if _THIN_MARGIN < budget.use(best) <= 1:
        found.append(
            f"Only {percent(1 - budget.use(best))} of the budget is to spare, so a slightly busier "
            "machine would miss it."
        )
    if disturbed := [str(each.point) for each in trials if each.finding("machine_busy")]:
        found.append(
            f"Other programs used the machine during trial {', '.join(disturbed)}, so a better "
            "setting may have been missed."
        )
    late = [str(each.point) for each in trials if each.finding("emulation_late")]
    if late and not best.finding("emulation_late") and not best.control:
        found.append(
            f"In trial {', '.join(late)}, this machine could not emulate the workers in time, so "
            "the server may do more there than it showed."
        )
    # Of a target's loads, those are left out that could only be worse.
    is_past_the_best = best.target and best.settings != trials[-1].settings
    if not is_past_the_best and (untried := _untried(best, trials, space)):
        found.append(f"No trial had {' or '.join(untried)}.")
    return found


def _untried(best: PointResult, trials: list[PointResult], space: Space) -> list[str]:
    """The listed values that no trial had. A lighter load than the best's needs none."""
    flags = []
    for name in space.listed:
        tried = {getattr(each.settings, name) for each in trials}
        values = [value for value in space.values_of(name) if value not in tried]
        if name in LOAD_SETTINGS:
            values = [value for value in values if value > getattr(best.settings, name)]
        if values:
            flags.append(f"--{name} {to_text(values)}")
    return flags
