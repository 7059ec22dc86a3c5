"""Robots: the rule, known answers on the virtual clock, and remedies that are followed."""

import itertools
import json
import math
import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.plan.changes import as_flags
from bench.plan.robot import Robot
from bench.plan.server import Objects, plan_server
from bench.store.curve import Curve
from bench.workload.request_log import RequestLog
from tests.launching import codes, sim, written
from tests.virtual.clock import VirtualClock

GROOT = ["--config", "robots", "--max_wait_ms", 0]


@given(
    st.integers(1, 12),
    st.data(),
    st.lists(st.tuples(st.integers(1, 200), st.booleans()), min_size=1),
)
def test_the_rule_is_that_of_a_robot_that_looks_at_every_tick(chunk, data, replies):
    """A tick is 10 ns. Each reply has its delay, and whether it failed."""
    refill = data.draw(st.integers(0, chunk - 1))
    robot, left, taken, under_way = Robot(1e8, chunk, refill, 0), 0, 0, None
    for now in itertools.count(0, 10):
        if under_way and under_way[0] <= now:
            if under_way[1]:
                robot.failed(under_way[0])
            else:
                left = chunk - taken
                assert robot.answered(under_way[0])[:2] == (now, left)
            under_way = None
        taken, left = taken + bool(left), max(left - 1, 0)
        if left <= refill and not under_way:
            assert robot.due_ns == now
            if not replies:
                break
            delay, fails = replies.pop()
            under_way, taken = (now + delay, fails), 0


def one_robot(measure, tmp_path, refill, seconds):
    words = "--control_hz", 50, "--chunk", 20, "--refill", refill, "--observers", 1
    more = "--device", sim(tmp_path, 110), "--transport", "shm", "--max_wait_ms", 0
    return measure(*words, *more, "--duration_s", seconds)


@pytest.mark.parametrize(("refill", "share"), [(0, 5 / 25), (2, 3 / 21), (5, 0)])
def test_one_robot_starves_as_the_formula_says(refill, share, measure, virtual, tmp_path):
    """A reply takes 6 ticks, so it starves for s = 5 - refill of every 20 - refill + s."""
    measured = one_robot(measure, tmp_path, refill, 1000)
    (result,) = measured.results()
    control, last_s = result["control"], 0.12 + 0.02 * (19 - refill)
    # The window holds whole cycles, and then the wait for one more reply.
    assert (
        control["starved_share"] == control["worst_starved_share"] == pytest.approx(share, abs=1e-4)
    )
    assert control["action_age_s"]["mean"] == pytest.approx((0.12 + last_s) / 2, rel=1e-3)
    assert [each["changes"] for each in result["findings"]] == [{"refill": 6} if share else {}]


def test_the_trace_shows_the_queue_and_its_starved_stretches(measure, virtual, tmp_path):
    measured = one_robot(measure, tmp_path, 2, 2)
    measured.write_files()
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert {each["dur"] for each in events if each["name"] == "starved"} == {60_000}
    left = [min(e["args"].values()) for e in events if e["name"] == "robot 1: actions left"]
    assert left[-18 * 2 :].count(17) >= 2 and min(left) == 0
    assert measured.out.index("Starved ticks") < measured.out.index("Throughput, and")


@pytest.mark.parametrize(("max_batch", "kept", "starving"), [(1, 11, 13), (4, 32, 40), (8, 48, 56)])
def test_fleets_on_a_published_curve(max_batch, kept, starving, measure, virtual):
    words = "--max_batch", max_batch, "--in_flight", f"{kept},{starving}", "--duration_s", 60
    measured = measure(*GROOT, *words)
    small, large = (result["control"]["starved_share"] for result in measured.results())
    assert small == 0 < large
    assert f"with {kept} robot(s), each within 1%" in " ".join(measured.out.split())
    measured.write_files()
    assert "Starved ticks against robots" in Path("run/report.html").read_text()


@pytest.mark.parametrize(
    ("words", "cause", "changed"),
    [
        (["--in_flight", 20, "--refill", 2], "sent too late", {"refill"}),
        (["--in_flight", 30, "--max_batch", 1], "cannot supply", {"max_batch"}),
        (["--in_flight", 30, "--batch", False], "cannot supply", {"batch"}),
        (["--in_flight", 150, "--max_batch", 8], "cannot supply", {"in_flight"}),
        (["--in_flight", 200, "--max_batch", 1], "cannot supply", {"in_flight", "max_batch"}),
        (["--in_flight", 64, "--max_batch", 8], "relieves the device", {"refill"}),
        (["--in_flight", 54, "--max_batch", 8, "--refill", 45], "need 64.8 replies", {"refill"}),
        (
            [
                "--in_flight",
                3,
                "--chunk",
                10,
                "--refill",
                4,
                "--max_batch",
                4,
                "--max_wait_ms",
                "auto",
            ],
            "wait to fill",
            {"max_wait_ms"},
        ),
        (["--in_flight", 1, "--chunk", 2], "cannot supply", {"chunk", "refill"}),
    ],
)
def test_each_remedy_ends_the_starving(words, cause, changed, measure, virtual):
    (result,) = measure(*GROOT, *words).results()
    finding = result["findings"][0]
    assert (finding["code"], set(finding["changes"])) == ("starved", changed)
    assert cause in finding["text"]
    flags = as_flags(finding["changes"]).split()
    (after,) = measure(*GROOT, *words, *flags, "--duration_s", 60, "--run_dir", "after").results()
    assert after["control"]["starved_share"] == 0


@pytest.mark.parametrize(("robots", "refill", "changed"), [(3, 0, "refill"), (30, 25, "in_flight")])
def test_so_does_each_remedy_for_a_target(robots, refill, changed, measure, virtual):
    virtual.cpu = Curve("slow", [1], [70_000])
    words = "--target", "ws://127.0.0.1:1", "--control_hz", 30, "--chunk", 50, "--observers", 1
    words += "--in_flight", robots, "--refill", refill
    finding = measure(*words).results()[0]["findings"][0]
    assert list(finding["changes"]) == [changed]
    (after,) = measure(
        *words, *as_flags(finding["changes"]).split(), "--run_dir", "after"
    ).results()
    assert after["control"]["starved_share"] == 0


def test_a_growing_backlog_shows_before_anyone_starves(measure, virtual):
    (result,) = measure(*GROOT, "--max_batch", 8, "--in_flight", 51, "--duration_s", 6).results()
    assert (result["control"]["starved_share"], codes(result)) == (0, ["overloaded"])


def test_our_own_late_timers_are_not_blamed_on_the_server(measure, virtual, monkeypatch, tmp_path):
    passed = RequestLog.passed

    def stall_now_and_then(log, now):
        passed(log, now)
        if now // 10**8 % 10 == 0:
            log_clock[0].sleep_ns(4 * 10**8)

    log_clock = []
    start = VirtualClock.__init__
    monkeypatch.setattr(VirtualClock, "__init__", lambda c: (start(c), log_clock.append(c))[0])
    monkeypatch.setattr(RequestLog, "passed", stall_now_and_then)
    words = "--control_hz", 50, "--chunk", 20, "--observers", 1, "--in_flight", 10
    (result,) = measure(*words, "--device", sim(tmp_path, 5), "--transport", "shm").results()
    assert result["control"]["starved_share"] > 0 and result["control"]["starved_by_us"] > 0.9
    assert codes(result)[0] == "emulation_late" and "starved" not in codes(result)


def test_tune_finds_the_most_robots_and_serve_reads_its_file(measuring_command, virtual):
    measuring_command(
        "tune", "--config", "robots", "--refill", 25, "--starved", 0.01, "--run_dir", "run"
    )
    tuned = written("run")["tune"]
    assert tuned["robots"] in (47, 48) and tuned["best"]["max_batch"] == 8  # 48 is the ideal
    assert tuned["best"]["duration_s"] == 30 and tuned["trials"] <= 6
    plan = plan_server({"config": "run/best.yaml"}, Objects(), False, is_open=True)
    assert (plan.engine.batch_limit, plan.engine.clients) == (tuned["best"]["max_batch"], 256)
    measuring_command("--config", "run/best.yaml", "--duration_s", 60, "--run_dir", "again")
    assert written("again")["benchmark_results"][0]["control"]["worst_starved_share"] <= 0.01


def test_tune_shows_what_a_smaller_refill_costs(measuring_command, virtual):
    out = measuring_command("tune", "--config", "robots", "--starved", "1%", "--run_dir", "run").out
    tuned = written("run")["tune"]
    assert tuned["robots"] > 60 and tuned["best"]["refill"] < 25
    ages = re.findall(r"and ([\d.]+) s at p95", " ".join(out.split()))
    assert float(ages[0]) > float(ages[1])


@pytest.mark.parametrize(
    ("words", "fewest", "most"),
    [
        (["--refill", 25, "--agents", "1,2"], 92, 97),
        (["--refill", 45], 46, 50),
        (["--refill", 25, "--p95_ms", 200], 20, 44),
    ],
)
def test_tune_with_lists_a_large_refill_and_a_latency_budget(
    words, fewest, most, measuring_command, virtual
):
    fleet = "--device", "sim:gr00t_l40s", "--control_hz", 30, "--chunk", 50, "--starved", 0.01
    measuring_command("tune", *fleet, *words, "--run_dir", "run")
    assert fewest <= written("run")["tune"]["robots"] <= most


def test_tune_searches_a_target_s_fleet_and_says_when_none_fits(measuring_command, virtual):
    words = "tune", "--target", "ws://127.0.0.1:1", "--control_hz", 30, "--starved", 0
    virtual.cpu = Curve("slow", [1], [70_000])
    measuring_command(*words, "--chunk", 50, "--run_dir", "run")
    assert written("run")["tune"]["robots"] in (math.floor(25 / 30 / 0.07), 12)
    shown = measuring_command(*words, "--chunk", 2, "--run_dir", "none", code=3)
    assert written("none")["tune"]["robots"] is None and "longer chunk" in " ".join(
        shown.out.split()
    )


def test_compare_sees_robots_that_begin_to_starve(measuring_command, virtual):
    words = *GROOT, "--in_flight", 1, "--refill", 2, "--repeats", 3
    virtual.slowdown = lambda *_: 1.35
    measuring_command(*words, "--run_dir", "old")
    virtual.slowdown = lambda *_: 1.42  # only 5% slower, but past the third tick
    measuring_command(*words, "--run_dir", "new")
    assert "starved ticks went from 0% to 2." in " ".join(
        measuring_command("compare", "old", "new", code=1).out.split()
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--control_hz", 30, "--rate", 5], "cannot take --rate"),
        (["--control_hz", 30, "--chunk", 4, "--refill", 4], "must be below --chunk 4"),
        (["--chunk", 4], "--chunk is for robots"),
        (["tune", "--control_hz", 30], "such as --starved 0.01"),
        (["tune", "--starved", 0.01], "--starved is for robots"),
        (
            ["tune", "--config", "robots", "--starved", 0, "--in_flight", "1,2"],
            "no list of --in_flight",
        ),
        (["advise", "--control_hz", 30], "tune --starved"),
    ],
)
def test_settings_that_contradict_robots_are_refused(words, message, measuring_command):
    assert message in measuring_command(*words, code=2).err


def test_real_robots_starve_on_every_transport_if_a_reply_takes_longer_than_they_allow(measure):
    """A stall can only add starved ticks. The model waits 30 ms, or three ticks."""
    model = "slow.py:make"
    Path("slow.py").write_text("import time\nmake = lambda: lambda x: time.sleep(0.03) or x[:, 0]")
    words = "--control_hz", 100, "--chunk", 6, "--refill", 0, "--observers", 1, "--in_flight", 2
    measured = measure(
        *words, "--model", model, "--transport", "rpc,tcp,shm,local", "--duration_s", 0.5
    )
    for result in measured.results():
        assert 0.3 <= result["control"]["starved_share"] < 1 and result["control"]["robots"] == 2
    measured.write_files()
