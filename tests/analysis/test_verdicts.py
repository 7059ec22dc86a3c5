import re
import shlex
from dataclasses import replace

import numpy as np
import pytest
from msgspec import structs
from scipy import stats

from bench.analysis.metrics.repeats import per_repeat
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.saved_run import SavedReport
from bench.analysis.result import Finding, PerRepeat, PointResult, Spread, Times
from bench.analysis.statistics import ratio
from bench.analysis.verdicts import forward
from bench.analysis.verdicts.advice import Question, advise, still_to_measure
from bench.analysis.verdicts.compare import compare
from bench.errors import BadInput
from bench.host.machine import Machine
from bench.output.verdict_text import render_advice, render_markdown
from bench.plan.alternatives import alternatives
from bench.plan.curve import read_curve
from bench.plan.settings import Options, Point
from bench.plan.sweep import make_plan
from bench.store.curve import Curve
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
    assert list(ratio(new, old).bounds) == pytest.approx(expected)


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


def question_of(on_cuda=False, train_ms=0, **flags):
    plan, tables = alternatives(make_plan(flags, {"repeats": "5"}), "shm", on_cuda)
    return Question(plan, tables, train_ms)


def results_of(question, gain_of, repeats=4):
    points = enumerate(question.plan.points, 1)
    return [result_of(STEADY[:repeats] * gain_of(p), point=n, settings=p) for n, p in points]


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, "local"), (1.002, "tie"), (2, "server")])
def test_advice_judges_the_workers_as_they_are(gain, verdict):
    question = question_of(on_cuda=True)
    points = question.plan.points
    assert [p.cuda_graphs for p in points].count(True) == 6 and len(points) == 16
    assert [p.cuda_graphs for p in points if p.observers == 1] == [False, True]
    results = results_of(question, lambda p: 9 if p.in_flight > 8 else gain if p.served else 1)
    advice = advise(question, results)
    assert advice.verdict == verdict and advice.best_flags == "--transport local --in_flight 16"
    assert advice.text.startswith("Let each worker interleave 16 games, with no server: ")
    assert "9.00 times the rate" in advice.text.split(". ")[0]
    words = {"local": "does not pay", "tie": "does not matter here", "server": "a server pays"}
    assert words[verdict] in advice.text and "bench.Server" not in render_advice(advice, [])[1]
    assert advice.ceiling_ratio is None and "Each worker blocks" in advice.why


def test_a_tie_from_noise_says_so():
    question = question_of()
    points = question.plan.points
    results = [result_of([10, 20], None, 1, points[0]), result_of([300, 301], None, 4, points[3])]
    advice = advise(question, results)
    assert advice.verdict == "tie" and advice.text.startswith("Undecided")
    assert "Best setting so far: " in render_advice(advice, [])[1]


def test_undecided_is_never_worded_as_no():
    question = question_of(observers="1,6")
    results = results_of(question, lambda p: 0.9 if p.served else 1, repeats=2)
    noisy = Spread([800, 1250], 1, None)
    for index, result in enumerate(results):
        if result.settings.served:
            repeats = structs.replace(result.per_repeat, states_per_s=noisy)
            results[index] = structs.replace(result, per_repeat=repeats)
    details, answer = render_advice(advise(question, results), [])
    answer = " ".join(answer.split())
    assert answer.startswith("Undecided") and "is undecided with 1 or 6" in answer
    assert not re.search("none|not pay|Keep the", answer) and " tie " not in details


def test_the_flags_and_the_code_are_of_the_one_recommended_row():
    question = question_of()
    gains = {1: 2, 16: 9}
    results = results_of(question, lambda p: gains[p.in_flight] if p.transport == "shm" else 1)
    answer = render_advice(advise(question, results), [])[1]
    assert answer.startswith("Build a server, and let each worker interleave 16 games")
    assert "setting: --transport shm --max_wait_ms 0 --in_flight 16\n" in answer
    assert "bench.Server(observers=8, in_flight=16, max_wait_ms=0.0)" in answer


@pytest.mark.parametrize(("vector", "opening"), [(3, "Step all games"), (2.1, "Build a server")])
def test_the_headline_says_if_a_vector_environment_beats_the_best_server(vector, opening):
    question = question_of()
    results = results_of(question, lambda p: vector if p.observers == 1 else 2 if p.served else 1)
    text = advise(question, results).text
    assert (
        text.startswith(opening) and f"best server for these workers, at {vector / 2:.2f}" in text
    )


def test_the_best_flags_give_the_best_row():
    question = question_of(agents="2", observers="8", state_size="4")
    for best in question.plan.points:
        flags = advise(
            question, results_of(question, lambda p, best=best: 1 + (p == best))
        ).best_flags
        words = shlex.split(flags)
        (again,) = make_plan({name[2:]: text for name, text in zip(words[::2], words[1::2])}).points
        same = ("observers", "transport", "in_flight", "overlap", "max_wait_ms", "state_size")
        assert all(getattr(again, name) == getattr(best, name) for name in same)
        assert again.agents == best.agents or not best.served


def test_the_verdict_says_so_if_other_programs_used_the_cores():
    question = question_of(observers="2")
    results = results_of(question, lambda point: 2 if point.served else 1)
    quiet = advise(question, results).text
    results[0] = structs.replace(results[0], findings=[Finding("machine_busy", "")])
    added = advise(question, results).text.removeprefix(quiet)
    assert added.startswith(f" Other programs used the cores during 1 of the {len(results)} rows")
    assert "Other programs" not in quiet


def test_advice_says_from_how_many_workers_a_server_pays():
    question = question_of(observers="2,8,32")
    advice = advise(question, results_of(question, lambda p: p.observers / 4 if p.served else 1))
    assert (advice.observers, advice.verdict, advice.pays_from) == (32, "server", 8)
    assert [(each.observers, each.verdict) for each in advice.by_observers] == [
        (2, "local"),
        (8, "server"),
    ]
    assert "does not pay with 2, and pays with 8 or 32" in advice.text


def test_training_shrinks_the_gain_and_no_row_passes_the_ceiling():
    question = question_of(train_ms=1, think_ms="1")
    results = results_of(question, lambda p: 4 if p.served else 1)
    advice = advise(question, [structs.replace(r, think_s=Times(0.01, 0, 0)) for r in results])
    assert max(row.loop_ratio for row in advice.rows) == pytest.approx(2 / 1.25, rel=0.01)
    assert advice.ceiling_states_per_s >= max(row.states_per_s for row in advice.rows)
    assert advice.ceiling_ratio * advice.rows[0].states_per_s == pytest.approx(
        advice.ceiling_states_per_s
    )


def test_another_model_s_curve_gives_no_verdict_but_what_a_device_must_do():
    question = question_of(model="tower", state_size="2-3-3")
    results = results_of(question, lambda p: 2 if p.served else 1)
    results = [structs.replace(r, has_wrong_curve=r.settings.served) for r in results]
    advice = advise(question, results)
    assert advice.verdict == "unknown" and "transport local" in advice.best_flags
    # A batch of 4 has 4 ms at the baseline's rate. It took 2 ms, of which the device had 0.1.
    assert "a batch of 4.00 in under 2.10 ms" in advice.text
    assert "`actorbench forward --model tower --state_size 2-3-3`" in advice.text


def test_only_rows_that_could_change_the_advice_are_repeated():
    question = question_of()
    gains = [1, 1.2, 1.1, 0.3, 0.3, 3, 2.5, 2.2, 2, 9]

    def wanted(repeats):
        results = results_of(question, lambda p: gains[question.plan.points.index(p)], repeats)
        return still_to_measure(question, results)

    assert still_to_measure(question, []) == list(range(10))
    assert (wanted(1), wanted(2), wanted(3)) == ([0, 5, 9], [0, 5, 9], [])
    gains[5:9] = 1.5, 1.2, 1.1, 0.9
    assert (wanted(1), wanted(2)) == ([0, 2, 5, 6, 7, 8, 9], [0, 5, 9])


def test_a_verdict_says_what_new_lacks_what_grew_and_what_disturbed_it():
    old = report(result_of(STEADY), result_of(STEADY, seed=1))
    assert "NEW lacks 1 of OLD's 2 points" in compare(old, report(result_of(STEADY)), 0.1).text
    noisy = result_of([600, 1000, 1300])
    stages = noisy.per_repeat.stage_means_s | {"forward": [2e-4]}
    noisy = structs.replace(
        noisy,
        per_repeat=structs.replace(noisy.per_repeat, stage_means_s=stages),
        findings=[Finding("machine_busy", "")],
    )
    text = compare(old, report(noisy), 0.1).text
    assert text.startswith("Inconclusive") and "`forward` clearly grew" in text
    assert "in NEW, other programs used the cores" in text


def test_markdown_keeps_users_text_as_text():
    model = "_a_|`b`@me<i>.py:f"
    old, new = (
        replace(report(result_of(STEADY * n), model=model), swept=("model",)) for n in (2, 1)
    )
    lines = render_markdown(compare(old, new, 0.1)).splitlines()
    assert f"At `` model={model} ``, throughput" in lines[0]
    assert lines[4].startswith("| `` model=_a_\\|`b`@me<i>.py:f `` |")


def test_the_published_curve_needs_more_than_eight_blocking_workers():
    """A state costs 88 / 256 us at batch 256, and under half of that, 162 / 1,024, at the last."""
    curve = read_curve("rtx3090")
    found = forward.judge(curve, Point())
    assert (found.levels_off_at, found.still_growing) == (1024, True)
    assert (found.supply, found.supply_reaches_it) == (8, False) and "128 games" in found.text
    assert not forward.judge(curve, Point(in_flight=127)).supply_reaches_it
    assert forward.judge(curve, Point(in_flight=128)).supply_reaches_it


def test_a_curve_levels_off_where_a_state_costs_a_quarter_more_than_the_least():
    curve = Curve("made up", [1, 16, 256, 1024], [80, 90, 320, 1024])
    found = forward.judge(curve, Point(in_flight=32))
    assert (found.levels_off_at, found.still_growing, found.supply_reaches_it) == (256, False, True)
