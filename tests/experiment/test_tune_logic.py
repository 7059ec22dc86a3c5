"""What `tune` tries next, on the virtual clock, and what it concludes from made-up results."""

from dataclasses import replace
from pathlib import Path

import pytest
from msgspec import structs

from bench.analysis.metrics.repeats import spread_of
from bench.analysis.metrics.summary import summarise
from bench.analysis.result import Finding, Latencies, PerRepeat, PointResult
from bench.analysis.verdicts.ranking import Budget
from bench.analysis.verdicts.tuned import Search, judge
from bench.engine.timing import with_steps
from bench.experiment import run
from bench.experiment.tune.chooser import Chooser
from bench.experiment.tune.predictor import Trial
from bench.experiment.tune.script import _safer
from bench.plan.curve import curve_to_yaml
from bench.plan.search_space import Space
from bench.plan.sweep import make_plan
from bench.store.curve import Curve
from tests.analysis.synthetic import lockstep

STEPPED = Curve("stepped", [1, 32, 33, 64], [3500, 3800, 6200, 7500])
LINE = Curve("line", [1, 1024], [2031.2, 149138.6])
FREE = ("max_batch", "max_wait_ms", "overlap")


def texts_of(flags):
    return {name: str(value) for name, value in {"transport": "shm", "repeats": 5, **flags}.items()}


def space_of(plan):
    return Space(plan.points, plan.swept, FREE, plan.options)


class Trials:
    """A chooser whose trials the engine measures."""

    def __init__(self, supervisor, curve, budget, **flags):
        Path("curve.yaml").write_text(curve_to_yaml(curve))
        shared = {"device": "sim:curve.yaml", "duration_s": 1, "warmup_s": 0.05}
        self._session = run.begin(supervisor, texts_of(shared | flags))
        self.space, self._budget = space_of(self._session.run.plan), budget
        self.chooser, self.made = Chooser(self.space, budget), []

    def measure(self, point):
        assert point not in self.points()
        result = self._session.measure(point)
        self.made.append(Trial(result, self._session.workloads(result.point - 1)))

    def search(self, most):
        """Returns the best trial's result."""
        while len(self.made) < most and (point := self.chooser.next_point(self.made)):
            self.measure(point)
        return max((trial.result for trial in self.made), key=self._budget.rank)

    def points(self):
        return [trial.point for trial in self.made]


def test_the_curve_leads_straight_to_the_size_before_a_step(supervisor, virtual):
    trials = Trials(supervisor, STEPPED, Budget(), observers=3, in_flight=13)
    best = trials.search(most=3)
    assert trials.points()[0].max_batch is None and best.settings.batch_limit() == 32
    assert best.states_per_s == pytest.approx(32 / 0.0038, rel=0.01)


def test_it_finds_the_highest_load_within_the_budget(supervisor, virtual):
    """In theory (arXiv 1912.06322), the mean latency is 5.9 ms at 3,477 and 9.8 ms at 4,868."""
    rates = "695,2086,3477,4868,8000"
    best = Trials(supervisor, LINE, Budget(p95_ms=9.8), observers=2, rate=rates).search(most=6)
    assert best.settings.rate == 3477 and best.observer_latency.p95 <= 0.0098


def test_trials_overrule_a_forecast_that_is_wrong(supervisor, virtual):
    def slowdown(point, repeat, batch):  # the forecast knows nothing of either
        return {1: 1, 2: 0.55, 4: 1.4}[point.threads] * (1.7 if point.overlap else 1)

    virtual.slowdown = slowdown
    load = {"observers": 4, "in_flight": 4, "think_ms": 0.3}
    best = Trials(supervisor, LINE, Budget(), **load, threads="1,2,4").search(most=8)
    assert (best.settings.threads, best.settings.overlap) == (2, False)


def test_one_unlucky_trial_does_not_rule_out_a_load(supervisor, virtual):
    load = {"observers": 2, "think": "parallel", "think_ms": 10, "in_flight": "32,256,512"}
    small = Curve("small", [1, 64], [300, 900])
    trials = Trials(supervisor, small, Budget(p95_ms=5), **load, duration_s=0.25)
    virtual.slowdown = lambda point, repeat, batch: (
        4 if len(trials.made) == 3 and 100 <= batch < 120 else 1
    )
    for games, limit in [(32, 64), (256, 32), (256, 512), (512, 128)]:
        changes = {"in_flight": games, "max_batch": limit, "max_wait_ms": 0.0, "overlap": True}
        trials.measure(trials.space.moved(trials.space.given[0], changes))
    assert trials.made[-1].result.observer_latency.p95 > 0.005
    assert trials.search(most=8).settings.in_flight == 512


def test_a_setting_that_failed_rules_out_its_like(supervisor, virtual):
    trials = Trials(supervisor, STEPPED, Budget(), observers=3, in_flight=13)
    trials.search(most=1)
    trials.chooser.next_point(trials.made)
    trials.chooser.rule_out(replace(trials.points()[0], overlap=True), ran_out_of_memory=False)
    trials.search(most=5)
    assert len(trials.made) > 1 and not any(point.overlap for point in trials.points())


def test_graphs_get_a_trial_on_the_best_server_while_no_server_is_the_best():
    plan = make_plan(texts_of({"transport": "local,rpc,shm"}))
    chooser, trials = (
        Chooser(Space(plan.points, plan.swept, (*FREE, "cuda_graphs"), plan.options), Budget()),
        [],
    )
    while point := chooser.next_point(trials):
        rate = {"local": 27, "rpc": 4, "shm": 25}[point.transport] * (1 + point.cuda_graphs)
        trials.append(Trial(result_of(len(trials) + 1, point, [rate], [1]), []))
    assert [t.point.transport for t in trials if t.point.cuda_graphs] == ["shm"]
    assert [t.point.transport for t in trials].count("rpc") == 1


def test_no_trial_goes_to_a_server_that_must_lose_to_none(supervisor, virtual):
    trials = Trials(supervisor, LINE, Budget(), transport="shm,local")
    served, local = trials.space.given
    trials.measure(served)
    trials.made.append(Trial(result_of(2, local, [10 * trials.made[0].result.rate], [1]), []))
    trials.search(most=15)
    assert [point.max_wait_ms for point in trials.points()[2:]] == ["auto", 0]


def test_a_real_model_s_step_is_found_between_the_sizes_timed():
    def time_ns(size):
        return 4_800_000 if size <= 44 else 7_000_000

    costs = with_steps([(size, time_ns(size)) for size in (1, 32, 64)], [*range(1, 65)], time_ns)
    assert [size for size, _ in costs] == [1, 32, 44, 45, 64]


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


SPACE = space_of(make_plan(texts_of({"in_flight": "1,2,4"})))
START, SAFE, FAST = SPACE.given
TRIALS = [
    result_of(1, START, [100], [2]),
    result_of(2, SAFE, [200], [3]),
    result_of(3, FAST, [400], [4.8]),
]
FRESH_START = result_of(4, START, [99, 100, 101, 100, 100], [2] * 5)


def finished(*finals, trials=TRIALS):
    return Search(SPACE, Budget(p95_ms=5), trials, list(finals), is_finished=True)


def test_the_fresh_repeats_are_reported_and_not_the_lucky_trial():
    tuned = judge(finished(FRESH_START, result_of(5, FAST, [300, 310, 290, 305, 295], [4.9] * 5)))
    assert (tuned.met, tuned.states_per_s, tuned.p95_s) == (True, 300, pytest.approx(0.0049))
    assert tuned.gain_interval[0] < 3 < tuned.gain_interval[1]
    assert "in 5 of 5 fresh repeats" in tuned.text and "--in_flight 4 is the most" in tuned.why
    assert tuned.cautions == [
        "Only 2.0% of the budget is to spare, so a slightly busier machine would miss it."
    ]


def test_a_budget_that_the_repeats_miss_is_not_kept_and_a_safer_setting_follows():
    missed = result_of(5, FAST, [400] * 5, [4.5, 4.6, 4.7, 5.2, 5.3])
    assert _safer(finished(FRESH_START, missed)) == SAFE
    tuned = judge(finished(FRESH_START, missed, result_of(6, SAFE, [200] * 5, [3] * 5)))
    assert (tuned.met, tuned.best["in_flight"]) == (True, 2)
    assert [row.outcome for row in tuned.finals] == ["kept", "over", "kept"]


@pytest.mark.parametrize("code", ["overloaded", "emulation_late"])
def test_a_low_latency_proves_nothing_if_the_load_was_not_served(code):
    tuned = judge(finished(result_of(4, START, [100] * 5, [1] * 5, [code])))
    assert not tuned.met and tuned.why == f"The text of {code}."
    assert tuned.why not in tuned.cautions


def test_a_miss_blames_the_model_only_if_its_smallest_batch_is_too_slow():
    missed = finished(result_of(4, FAST, [100] * 5, [9] * 5))
    assert "list lower values of --in_flight" in judge(missed, LINE).why
    assert "even for the smallest batch" in judge(missed, Curve("slow", [1], [6000])).why


def test_an_unfinished_search_claims_nothing():
    tuned = judge(Search(SPACE, Budget(p95_ms=5), TRIALS, []))
    assert not tuned.met and tuned.best["in_flight"] == 4 and "did not finish" in tuned.text
