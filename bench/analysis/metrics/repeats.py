"""Combine the repeats of one point."""

from collections.abc import Iterable
from statistics import median

from msgspec import structs

from bench.analysis.metrics.control import over_repeats
from bench.analysis.metrics.target import with_failures_of_all
from bench.analysis.result import Latencies, Metrics, Percentiles, PerRepeat, Spread
from bench.analysis.statistics import interval


def middle_of(repeats: list[Metrics]) -> int:
    """The index of the repeat with the median rate."""
    by_rate = sorted(range(len(repeats)), key=lambda index: repeats[index].requests_per_s or 0)
    return by_rate[(len(repeats) - 1) // 2]


def combine(repeats: list[Metrics]) -> Metrics:
    """Rates and percentiles are medians. Breakdowns are the median repeat's, so they add up."""
    middle = repeats[middle_of(repeats)]
    requests_per_s = median(each.requests_per_s or 0.0 for each in repeats)
    open_loop = middle.open_loop
    # A clock that was bad in one repeat must show, whichever repeat is the median.
    clock = structs.replace(
        middle.clock,
        worst_bound_s=max(each.clock.worst_bound_s for each in repeats),
        out_of_order=sum(each.clock.out_of_order for each in repeats),
        out_of_order_beyond_bound=sum(each.clock.out_of_order_beyond_bound for each in repeats),
    )
    first_calls = [each.first_calls for each in repeats if each.first_calls]
    controls = [each.control for each in repeats if each.control]
    learner, trained = middle.learner, [r.learner.trained_per_s for r in repeats if r.learner]
    return structs.replace(
        with_failures_of_all(middle, repeats),
        learner=structs.replace(learner, trained_per_s=median(trained)) if learner else None,
        control=over_repeats(middle.control, controls) if middle.control else None,
        requests_per_s=requests_per_s,
        states_per_s=median(each.states_per_s or 0.0 for each in repeats),
        agent_latency=_latencies(each.agent_latency for each in repeats),
        agent_throughput=_medians(each.agent_throughput for each in repeats),
        observer_latency=_latencies(each.observer_latency for each in repeats),
        observer_throughput=_medians(each.observer_throughput for each in repeats),
        open_loop=structs.replace(open_loop, achieved_per_s=requests_per_s) if open_loop else None,
        clock=clock,
        first_calls=max(first_calls, key=lambda calls: calls.time_s, default=None),
        cut_short=tuple(sorted({part for each in repeats for part in each.cut_short})),
    )


def per_repeat(repeats: list[Metrics]) -> PerRepeat:
    means = [each.stages_s.means() for each in repeats]
    latencies = [each.observer_latency for each in repeats if each.observer_latency]
    trained = [each.learner.trained_per_s for each in repeats if each.learner]
    moving = [max(1 - each.control.starved_share, 1e-6) for each in repeats if each.control]
    return PerRepeat(
        moving_share=spread_of(moving) if moving else None,
        trained_per_s=spread_of(trained) if trained else None,
        requests_per_s=spread_of(each.requests_per_s for each in repeats),
        states_per_s=spread_of(each.states_per_s for each in repeats),
        observer_p95_s=spread_of(each.p95 for each in latencies),
        observer_p99_s=spread_of(each.p99 for each in latencies),
        stage_means_s={stage: [each[stage] for each in means] for stage in means[0]},
    )


def spread_of(figures: Iterable[float | None]) -> Spread:
    values = [value for value in figures if value is not None]
    return Spread(values, median(values), interval(values).bounds)


def _medians(repeats: Iterable[Percentiles | None]) -> Percentiles | None:
    rows = [structs.astuple(each) for each in repeats if each]
    return Percentiles(*map(median, zip(*rows))) if rows else None


def _latencies(repeats: Iterable[Latencies | None]) -> Latencies | None:
    rows = [structs.astuple(each) for each in repeats if each]
    if not rows:
        return None
    *percentiles, longest = zip(*rows)
    return Latencies(*map(median, percentiles), max=max(longest))  # type: ignore[misc]
