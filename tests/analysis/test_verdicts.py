from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from scipy import stats

from bench.analysis.metrics.repeats import per_repeat
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.saved_report import SavedReport
from bench.analysis.result import PerRepeat, PointResult, Spread
from bench.analysis.statistics import ratio
from bench.analysis.verdicts import forward
from bench.analysis.verdicts.advice import advise
from bench.analysis.verdicts.compare import compare
from bench.errors import BadInput
from bench.host.machine import Machine
from bench.plan.alternatives import alternatives
from bench.plan.curve import read_curve
from bench.plan.settings import Options, Point
from bench.plan.sweep import make_plan
from bench.store.headers import Versions
from tests.analysis.synthetic import lockstep

METRICS = summarise(lockstep(rounds=20))
VERSIONS = Versions("0", "3", "1", None)


def result_of(rates, latencies=None, point=1, settings=None, simulated=False, **changes):
    rates = [float(rate) for rate in rates]
    p95 = [1 / rate for rate in rates] if latencies is None else list(latencies)
    repeats = PerRepeat(
        requests_per_s=Spread(rates, 1, None),
        states_per_s=Spread(rates, 1, None),
        observer_p95_s=Spread(p95, 1, None),
        stage_means_s=per_repeat([METRICS]).stage_means_s,
    )
    figures = structs.asdict(METRICS)
    if simulated:
        figures["per_agent"] = [structs.replace(METRICS.per_agent[0], device="sim")]
    return PointResult(
        **figures,
        point=point,
        settings=settings or Point(**changes),
        per_repeat=repeats,
        notes=[],
        profile=None,
        findings=[],
    )


def report(*results, versions=VERSIONS, **changes):
    return SavedReport(
        options=Options(),
        swept=(),
        complete=True,
        machine=Machine("h", "Linux", "a CPU", 2),
        versions=versions,
        results=[structs.replace(r, settings=replace(r.settings, **changes)) for r in results],
    )


def test_the_interval_is_welch_s():
    new, old = [9, 11, 14, 10], [20, 21, 19]
    expected = np.exp(
        stats.ttest_ind(np.log(new), np.log(old), equal_var=False).confidence_interval()
    )
    assert [ratio(new, old).low, ratio(new, old).high] == pytest.approx(expected)


@pytest.mark.parametrize(("points", "repeats", "noise"), [(1, 3, 0.2), (8, 3, 0.05), (4, 8, 0.1)])
def test_false_alarms_stay_under_five_percent_at_the_very_edge(points, repeats, noise):
    """The true loss equals the tolerance, which is the hardest case that is no regression."""
    rng = np.random.default_rng(0)

    def draw(rate, latency):
        values = np.exp(rng.normal(0, noise, (points, 2, repeats)))
        return report(
            *(result_of(rate * a, latency * b, seed=n) for n, (a, b) in enumerate(values))
        )

    verdicts = [compare(draw(1000, 1), draw(900, 1.1), 0.1).verdict for _ in range(400)]
    assert 0 < verdicts.count("regression") <= 20


STEADY = np.array([1000, 1005, 995, 1002])


@pytest.mark.parametrize(
    ("new", "verdict", "words"),
    [
        (result_of(STEADY * 0.95), "ok", "ruled out"),
        (result_of(STEADY * 0.7), "regression", "-30%"),
        (result_of(STEADY, 1.5 / STEADY), "regression", "p95 by +50%"),
        (result_of(STEADY[:2] * 0.5), "inconclusive", "2 repeat(s)"),
        (result_of([800, 1000, 1200]), "inconclusive", "About --repeats"),
        (result_of([700, 900, 1157]), "inconclusive", "too near the tolerance"),
    ],
)
def test_each_verdict(new, verdict, words):
    found = compare(report(result_of(STEADY)), report(new), 0.1)
    assert found.verdict == verdict and words in found.text


def test_files_match_by_base_name_and_differences_are_named():
    old = report(result_of(STEADY), result_of(STEADY, seed=1), model="a/n.py:f", device="sim:x")
    new = report(
        result_of(STEADY),
        model="b/n.py:f",
        device="sim:y",
        versions=structs.replace(VERSIONS, torch="2"),
    )
    found = compare(old, new, 0.1)
    assert found.differences == ["torch: 1 -> 2"] and len(found.unmatched) == 1
    assert compare(old, replace(new, complete=False), 0.1).verdict == "inconclusive"


def test_what_cannot_be_compared():
    real = report(result_of(STEADY))
    with pytest.raises(BadInput, match=r"differ in steps \(100 against 5\)"):
        compare(real, report(result_of(STEADY), steps=5), 0.1)
    simulated = result_of(STEADY, simulated=True)
    with pytest.raises(BadInput, match="NEW ran on a simulated device"):
        compare(real, report(simulated, device="sim:x"), 0.1)


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "local"), (1.002, "tie"), (2, "server")])
def test_advice_judges_the_workers_as_they_are(gain, verdict):
    plan = alternatives(make_plan({}), "shm", on_cuda=True)
    assert [p.cuda_graphs for p in plan.points].count(True) == 3 and len(plan.points) == 10
    results = [
        result_of(
            STEADY * (9 if p.in_flight > 1 else gain if p.served else 1), point=n + 1, settings=p
        )
        for n, p in enumerate(plan.points)
    ]
    advice = advise(plan, results)
    assert advice.verdict == verdict and advice.best_flags == "--transport local --in_flight 16"
    assert "9.00 times" in advice.text and advice.ceiling_ratio is None


def test_a_tie_from_noise_says_so():
    plan = alternatives(make_plan({}), "shm", on_cuda=False)
    results = [
        result_of([10, 20], point=1, settings=plan.points[0]),
        result_of([300, 301], point=3, settings=plan.points[2]),
    ]
    advice = advise(plan, results)
    assert advice.verdict == "tie" and advice.text.startswith("Too noisy")


def test_the_published_curve_needs_more_than_eight_blocking_workers():
    curve = replace(read_curve("rtx3090"), forward_us=[80, 81, 91, 94, 88, 340])
    found = forward.judge(curve, Point())
    assert (found.levels_off_at, found.supply, found.supply_reaches_it) == (256, 8, False)
    assert forward.judge(curve, Point(in_flight=32)).supply_reaches_it
