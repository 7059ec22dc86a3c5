"""Results of settings that no process measured: the replay of a known workload stands in."""

from msgspec import structs

from bench.analysis.findings.replay import Overheads, replay
from bench.analysis.metrics.repeats import spread_of
from bench.analysis.metrics.summary import summarise
from bench.analysis.result import Finding, Latencies, PerRepeat, PointResult
from tests.analysis.synthetic import lockstep

METRICS = summarise(lockstep(forward=1000, there=5, back=5))


def result_of(number, point, rates, p95s_ms, codes=(), **figures):
    """One rate and one p95 for each repeat."""
    rate, p95 = spread_of(rates), spread_of(ms / 1e3 for ms in p95s_ms)
    own = {
        "requests_per_s": rate.median,
        "states_per_s": rate.median,
        "observer_latency": Latencies(*[p95.median] * 6),
    }
    return PointResult(
        **structs.asdict(METRICS) | own | figures,
        point=number,
        settings=point,
        notes=[],
        profile=None,
        findings=[Finding(code, f"The text of {code}.") for code in codes],
        per_repeat=PerRepeat(
            requests_per_s=rate,
            states_per_s=rate,
            observer_p95_s=p95,
            observer_p99_s=p95,
            stage_means_s={},
        ),
    )


def replayed(number, point, team, factor=1.0, hiccup=1.0):
    """It is `factor` times as fast as the replay, and a hiccup multiplies its p95 alone."""
    played = replay(team, point, 0, Overheads(20, 20, 50, 2))
    rate = played.requests_per_s * factor
    codes = ["overloaded"] if rate < 0.95 * (point.rate or 0) else []
    return result_of(number, point, [rate], [played.p95_us / 1e3 / factor * hiccup], codes)
