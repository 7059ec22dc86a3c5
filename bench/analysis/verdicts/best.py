"""The best point of a sweep."""

from bench.analysis.result import PointResult


def best_of(results: list[PointResult]) -> PointResult:
    """The most states/s. Among open loops that keep up with one load, the lowest p95."""

    def keeps_up(result: PointResult) -> bool:
        return result.open_loop is not None and not result.finding("overloaded")

    steady = [result for result in results if keeps_up(result) or not result.open_loop] or results
    fastest = max(steady, key=lambda result: result.states_per_s)
    if not keeps_up(fastest):
        return fastest
    load = ("rate", "states_per_request")
    equals = [r for r in steady if r.values_of(load) == fastest.values_of(load)]
    return min(equals, key=lambda result: result.observer_latency.p95)
