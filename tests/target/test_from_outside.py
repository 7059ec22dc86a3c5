"""Figures and findings about a target of known cost, on the virtual clock."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

from bench.analysis.findings.target import with_findings_across
from bench.analysis.load import load_report
from bench.analysis.result import CpuUse
from bench.plan.settings import ServerSettings, names_of
from bench.store.curve import Curve
from tests.launching import codes, written

URL = "ws://127.0.0.1:1"
ONE = ["--target", URL, "--observers", 1, "--duration_s", 4]
ROUND_S = 0.0101  # 10 ms in the model, and 50 us each way


@pytest.fixture(autouse=True)
def ten_ms_a_batch(virtual):
    virtual.cpu = Curve("flat", [1, 1024], [10_000, 10_000])


def text_of(result, code):
    return next(each["text"] for each in result["findings"] if each["code"] == code)


def test_a_server_that_takes_requests_in_turn(measure):
    results = measure(*ONE, "--in_flight", "1,2,4,8").results()
    assert [r["requests_per_s"] for r in results] == pytest.approx(
        [1 / ROUND_S, 100, 100, 100], 0.005
    )
    assert "levels off at 100 requests/s, from 1 in flight" in text_of(results[3], "one_at_a_time")
    for key in ("mean_batch", "batches", "agent latency (seconds)", "agent_time", "server_s"):
        assert results[0][key] is None
    assert results[0]["resolved"]["max_batch"] is None


def test_full_cores_are_not_taken_for_a_lack_of_batching(measure):
    measure(*ONE, "--in_flight", "1,2")
    full = CpuUse(host="h", cores=2, used=0.2, others=1.8, processes={})
    results = [
        structs.replace(each, cpu=full, target=structs.replace(each.target, is_on_loopback=True))
        for each in load_report(Path("run")).results
    ]
    text = with_findings_across(results)[-1].findings[0].text
    assert "cores of its host are full" in text and "switch that on" not in text


def test_a_server_that_batches(measure, virtual):
    virtual.target = {"max_batch": 4}
    results = measure(*ONE, "--in_flight", "1,4,8,16").results()
    assert results[3]["requests_per_s"] == pytest.approx(400, 0.005)
    assert "about 4 requests at once" in text_of(results[3], "levels_off")


@pytest.mark.parametrize(
    ("load", "code", "words"),
    [
        (["--in_flight", "1,2,4"], "still_rising", "Add heavier loads"),
        (["--in_flight", "16,32"], "levels_off", "at most about 16 requests at once"),
        (["--in_flight", "4"], "sweep_the_load", "--observers 1 --in_flight 1,2,4,8,16,32"),
        (["--rate", "20,200", "--arrivals", "even"], "still_rising", "served 200 requests/s"),
        (["--rate", "20,900", "--arrivals", "even"], "levels_off", "about 8 requests at once"),
        (["--rate", "200", "--arrivals", "even"], "sweep_the_load", "--rate 20,100,200,400,800"),
        (["--think_ms", "1"], "sweep_the_load", "--observers 1,2,4,8,16"),
        (["--think_ms", "30"], "observer_bound", "Try --observers 2."),
    ],
)
def test_it_says_no_more_than_the_loads_show(load, code, words, measure, virtual):
    virtual.target = {"max_batch": 8}
    measured = measure(*ONE, *load)
    assert words in text_of(measured.results()[-1], code)
    assert not set(re.findall(r"--(\w+)", measured.out)) & set(names_of(ServerSettings))


@pytest.mark.parametrize(
    ("think_ms", "transit_us", "rate", "is_our_limit"),
    [
        (3, 50, 100, False),
        (5, 50, 100, False),
        (5, 100_000, 100, False),
        (5, 300_000, 100, False),
        (9.3, 50, 100, False),
        (20, 50, 50, True),
        (20, 300_000, 50, True),
    ],
)
def test_a_queue_that_grows_in_the_target_is_no_rate(
    think_ms, transit_us, rate, is_our_limit, measure, virtual
):
    virtual.transit_us["tcp"] = transit_us
    load = "--in_flight", 256, "--think", "sleep", "--think_ms", think_ms, "--duration_s", 1
    (result,) = measure(*ONE, *load).results()
    assert result["requests_per_s"] == pytest.approx(rate, rel=0.02)
    assert ("observer_bound" in codes(result)) == is_our_limit


@pytest.mark.parametrize(("batch_ms", "duration_s"), [(500, 5), (1000, 10), (1000, 3)])
def test_a_slow_batch_is_no_queue(batch_ms, duration_s, measure, virtual):
    virtual.cpu, virtual.target = Curve("flat", [1], [batch_ms * 1000]), {"max_batch": 1024}
    load = "--in_flight", 256, "--think", "sleep", "--think_ms", 10, "--duration_s", duration_s
    (result,) = measure(*ONE, *load).results()
    assert result["requests_per_s"] == pytest.approx(100, rel=0.01)
    assert "observer_bound" in codes(result)


def test_the_server_s_own_time_tells_transit_from_serving_at_once(measure, virtual):
    virtual.transit_us["tcp"], virtual.target_says_ns = 20_000, 10_000_000
    results = measure(*ONE, "--in_flight", "1,8,16").results()
    assert results[0]["server_s"] == pytest.approx({"mean": 0.01, "p50": 0.01, "p95": 0.01})
    assert "The other 40.0 ms of the mean latency, 80%" in text_of(results[0], "server_time")
    assert codes(results[2])[0] == "one_at_a_time"


@pytest.mark.parametrize(("every", "code"), [(200, 0), (10, 1)])
def test_failures_count_in_no_rate(every, code, measuring_command, virtual):
    virtual.target_failure = lambda point, rows: np.where(rows % every == 3, 4, -1)
    words = "--target", URL, "--observers", 1, "--warmup_s", 0, "--run_dir", "run"
    shown = measuring_command(*words, code=code)
    (result,) = written("run")["benchmark_results"]
    failed = 1000 // every
    assert (result["errors"], result["requests"]) == (failed, 1000 - failed)
    assert result["target_details"]["failures"] == {"timeout": failed}
    assert result["requests_per_s"] == pytest.approx((1 - 1 / every) / ROUND_S)
    assert result["invalid"] == ("INVALID" in shown.out) == bool(code)
    assert "&lt;b&gt;broke" in Path("run/report.html").read_text()
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert sum(each["name"] == "failed: timeout" for each in events) == failed


def test_a_target_is_measured_once_beside_a_sweep_of_our_agent(measure):
    words = "--target", f"default,{URL}", "--max_batch", "1,2", "--observers", 2
    measured = measure(*words, "--duration_s", 1)
    points = [(each["target"], each["mean_batch"]) for each in measured.results()]
    assert points == [(None, 1), (None, 2), (URL, None)]
    assert "may not do the same work" in measured.out
    measured.write_files()


def test_compare_pairs_two_targets_and_sees_a_slower_or_a_failing_one(measuring_command, virtual):
    def run(name, url=URL, code=0):
        words = "--observers", 1, "--duration_s", 1, "--repeats", 3, "--run_dir", name
        measuring_command("--target", url, *words, code=code)

    run("old")
    run("moved", "ws://127.0.0.1:2")
    assert "target: ws://127.0.0.1:1 -> ws" in measuring_command("compare", "old", "moved").out
    virtual.target_failure = lambda point, rows: np.where(rows % 50 == 3, 0, -1)
    run("failing", code=1)
    assert "failed too many" in measuring_command("compare", "old", "failing", code=1).out
    run("still_failing", code=1)
    assert "OLD and NEW" in measuring_command("compare", "failing", "still_failing", code=3).out
    virtual.target_failure, virtual.slowdown = lambda *_: -1, lambda *_: 1.25
    run("slow")
    assert "changed by -20%" in measuring_command("compare", "old", "slow", code=1).out


def test_a_load_that_fails_on_both_sides_hides_no_regression_at_another(measuring_command, virtual):
    virtual.target_failure = lambda point, rows: np.where(rows % 9 < point.in_flight - 1, 0, -1)
    words = "--target", URL, "--observers", 1, "--in_flight", "1,2", "--repeats", 3
    measuring_command(*words, "--duration_s", 1, "--run_dir", "old", code=1)
    virtual.slowdown = lambda *_: 1.25
    measuring_command(*words, "--duration_s", 1, "--run_dir", "new", code=1)
    out = measuring_command("compare", "old", "new", code=1).out
    assert "At in_flight=1, throughput changed by -20%" in " ".join(out.split())


def test_tune_finds_the_heaviest_load_that_keeps_the_budget(measuring_command, virtual):
    virtual.target = {"max_batch": 8}
    virtual.target_failure = lambda point, rows: np.where(rows % 2 & (point.in_flight > 8), 1, -1)
    measuring_command("tune", "--target", URL, "--p95_ms", 25, "--run_dir", "run")
    tuned = written("run")["tune"]
    assert (tuned["best"]["in_flight"], tuned["server_lines"]) == (8, None)
    assert [row["outcome"] for row in tuned["rows"]] == ["kept"] * 4 + ["invalid"] * 2
    measuring_command("--config", "run/best.yaml", "--run_dir", "again")
    assert written("again")["benchmark_results"][0]["requests_per_s"] == pytest.approx(792, 0.02)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--target", "localhost:8000"], "expected ws://HOST:PORT"),
        (["--target", "http://localhost:8000"], "names no model"),
        (["--target", "ws://me:hunter2@localhost"], "ACTORBENCH_TARGET_KEY"),
        (["--target", "ws://me:hunter2,x@localhost"], "expected ws://"),
        (["--target", "ws://localhost/?key=hunter2"], "ACTORBENCH_TARGET_KEY"),
        (["ws://me:hunter2@localhost"], "follows --target"),
        (["run", "ws://me:hunter2@localhost"], "without --target"),
        (["--target", URL, "--max_batch", 4], "a target has its own"),
        (["--target", URL, "--states_per_request", 4], "holds one state"),
        (["--target", URL, "--train_batch", 4], "cannot take --train_batch"),
        (["--transport", "web"], "name one with --target"),
        (["--example", "own.py:state"], "is for a target or your own model"),
        (["advise", "--target", URL], "--target default,URL"),
        (["tune", "--target", f"default,{URL}"], "one target"),
    ],
)
def test_what_cannot_work_is_refused_and_no_password_is_shown(words, message, measuring_command):
    shown = measuring_command(*words, code=2)
    assert message in shown.err and "hunter2" not in shown.err


@pytest.mark.parametrize("words", [["--target", URL], ["--transport", "tcp"]])
def test_a_slow_batch_at_the_window_s_edge_does_not_raise_the_rate(words, measure, virtual):
    virtual.cpu, virtual.target = Curve("slow", [1, 8], [500_000] * 2), {"max_batch": 8}
    (result,) = measure(*words, "--observers", 8, "--duration_s", 3, "--warmup_s", 2).results()
    assert result["requests_per_s"] <= 16 and result["states_per_s"] == result["requests_per_s"]
    if "tcp" in words:
        assert result["requests_per_s"] == pytest.approx(8 / 0.5001)


def test_a_server_that_sheds_load_is_not_told_to_take_more(measure, virtual):
    virtual.target = {"max_batch": 8}
    virtual.target_failure = lambda point, rows: np.where(rows % 2 & (point.in_flight > 4), 1, -1)
    results = measure(*ONE, "--in_flight", "1,4,8").results()
    assert "From the load of point 3 on, it fails" in text_of(results[1], "levels_off")
