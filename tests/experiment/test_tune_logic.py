"""What `tune` tries next and what it concludes, on made-up results."""

from dataclasses import replace

import pytest

from bench.analysis.metrics.workload import Team
from bench.analysis.verdicts.budget import Budget
from bench.analysis.verdicts.tuned import Search, judge
from bench.engine.timing import with_steps
from bench.experiment.tune.chooser import Chooser
from bench.experiment.tune.predictor import Trial
from bench.experiment.tune.script import _safer
from bench.plan.search_space import Space
from bench.plan.sweep import make_plan
from bench.store.curve import Curve
from tests.experiment.made_up import replayed, result_of

STEPPED = Curve("stepped", [1, 32, 33, 64], [3500, 3800, 6200, 7500])
LINE = Curve("line", [1, 1024], [2031.2, 149138.6])


def space_of(**flags):
    flags = {"transport": "shm", "repeats": 5, **flags}
    plan = make_plan({name: str(value) for name, value in flags.items()})
    return Space(plan.points, plan.swept, ("max_batch", "max_wait_ms", "overlap"), plan.options)


def search(space, budget, curve, most, factor=lambda point: 1, think_us=0):
    """Returns the best trial's result, and all the trials' points."""
    chooser, trials, team = Chooser(space, budget), [], Team(curve, [[think_us]], [1], 2000, 4)
    while len(trials) < most and (point := chooser.next_point(trials)):
        trials.append(Trial(replayed(len(trials) + 1, point, team, factor(point)), [team]))
    points = [trial.point for trial in trials]
    assert len(set(points)) == len(points)
    return max((trial.result for trial in trials), key=budget.rank), points


def test_the_curve_leads_straight_to_the_size_before_a_step():
    best, points = search(space_of(observers=3, in_flight=13), Budget(), STEPPED, most=3)
    assert points[0].max_batch is None and best.settings.batch_limit() == 32


def test_it_finds_the_highest_load_within_the_budget():
    """At 4,000 requests/s the p95 is about 9 ms, at 5,000 over 13, and 8,000 is too many."""
    space = space_of(observers=2, rate="1000,2000,4000,5000,8000")
    best, _ = search(space, Budget(p95_ms=11), LINE, most=6)
    assert best.settings.rate == 4000 and best.observer_latency.p95 <= 0.011


def test_trials_overrule_a_forecast_that_is_wrong():
    space = space_of(observers=4, in_flight=4, threads="1,2,4")

    def factor(point):  # the forecast knows nothing of threads, and likes overlap here
        return {1: 1, 2: 1.8, 4: 0.7}[point.threads] * (0.6 if point.overlap else 1)

    best, _ = search(space, Budget(), LINE, most=8, factor=factor, think_us=300)
    assert (best.settings.threads, best.settings.overlap) == (2, False)


def test_one_unlucky_trial_does_not_rule_out_a_load():
    space = space_of(observers=2, think="parallel", think_ms=10, in_flight="32,256,512")
    team = Team(Curve("small", [1, 64], [300, 900]), [[10_000]], [1], 2000, 4)
    trials = []
    for games, limit, hiccup in [(32, 64, 1), (256, 32, 1), (256, 512, 1), (512, 128, 3.5)]:
        changes = {"in_flight": games, "max_batch": limit, "max_wait_ms": 0.0, "overlap": True}
        point = space.moved(space.given[0], changes)
        trials.append(Trial(replayed(len(trials) + 1, point, team, hiccup=hiccup), [team]))
    assert trials[-1].result.observer_latency.p95 > 0.005
    chooser = Chooser(space, Budget(p95_ms=5))
    while len(trials) < 8 and (point := chooser.next_point(trials)):
        trials.append(Trial(replayed(len(trials) + 1, point, team), [team]))
    assert 512 in [trial.point.in_flight for trial in trials[4:]]


def test_a_setting_that_failed_rules_out_its_like():
    space, team = space_of(observers=3, in_flight=13), Team(STEPPED, [[0]], [1], 2000, 4)
    chooser, trials = Chooser(space, Budget()), []
    for number in range(1, 6):
        if point := chooser.next_point(trials):
            assert not (trials and point.overlap)
            trials.append(Trial(replayed(number, point, team), [team]))
        if number == 1:
            chooser.next_point(trials)
            chooser.rule_out(replace(point, overlap=True), ran_out_of_memory=False)
    assert len(trials) > 1


def test_a_real_model_s_step_is_found_between_the_sizes_timed():
    def time_ns(size):
        return 4_800_000 if size <= 44 else 7_000_000

    costs = with_steps([(size, time_ns(size)) for size in (1, 32, 64)], [*range(1, 65)], time_ns)
    assert [size for size, _ in costs] == [1, 32, 44, 45, 64]


SPACE = space_of(in_flight="1,2,4")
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
