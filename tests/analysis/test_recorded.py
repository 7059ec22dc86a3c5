import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import bench
from bench import timeline
from bench.timeline import recorder
from tests.browser import ALSO_IN_PERFETTO, perfetto
from tests.launching import LOCAL, ROOT, codes, launch, written

MS = 10**6


@pytest.fixture
def at(monkeypatch):
    """Set the recorder's clock, in milliseconds."""
    now = [0]
    timeline.start("p", folder="tl")
    origin = recorder.perf_counter_ns()
    monkeypatch.setattr(recorder, "perf_counter_ns", lambda: origin + now[0] * MS)
    yield lambda ms: now.__setitem__(0, ms)
    timeline.stop()


def loaded(**how):
    timeline.stop()
    return bench.load("tl", **how)


def exchange(at, start, key, served=True, receipt=True):
    at(start)
    with timeline.request(key):
        if served:
            at(start + 1)
            if receipt:
                timeline.received(list(key))
            at(start + 3)
            with timeline.batch([key], states=6):
                at(start + 7)
        at(start + 8)


def test_a_reused_key_links_each_send_to_its_own_batch(at):
    for start in range(0, 50, 10):
        exchange(at, start, ("w", 1), served=start != 10)
    result = loaded()["benchmark_results"][0]
    stages = {
        name: times and round(times["p95"] * 1000, 6) for name, times in result["stages_s"].items()
    }
    assert list(stages.values()) == [None, 1, 2, None, 4, None, 1, None]
    assert (
        result["requests"] == 5
        and result["mean_batch"] == 6
        and "1 request(s)" in result["notes"][0]
    )
    assert result["close_reasons"] is result["agent_time"]["host"] is result["cpu"] is None


def test_what_keep_last_dropped_is_outside_the_window(at):
    for name, keep_last in (("worker", None), ("server", 4)):
        timeline.start(name, folder="tl", keep_last=keep_last)
        for start in range(0, 100, 10):
            at(start + (name == "server"))
            with timeline.batch([1]) if name == "server" else timeline.request(1):
                at(start + (9 if name == "server" else 10))
    result = loaded()["benchmark_results"][0]
    assert result["requests"] == 3 and result["agent_time"]["forward"] == pytest.approx(0.8)


def first(**how):
    return loaded(**how)["benchmark_results"][0]


def total(shares):
    return sum(share or 0 for share in shares.values())


def serve(at, start, end, keys=(0,), **how):
    at(start)
    with timeline.batch(keys, **how):
        at(end)


def work(at, name, start, end, **how):
    at(start)
    with timeline.span(name, **how):
        at(end)


def test_a_first_batch_that_nobody_asked_for_shifts_no_pair(at):
    serve(at, 0, 1)
    for start in range(10, 60, 10):
        at(start)
        timeline.received(0)
        serve(at, start + 1, start + 3)
    at(60)
    timeline.received(0)
    result = first()
    assert result["agent latency (seconds)"]["p50"] == pytest.approx(0.003)
    assert result["agent latency (seconds)"]["max"] == pytest.approx(0.003)
    assert result["unpaired"] == {"requests": 0, "receipts": 1, "batch_keys": 0}


def test_as_many_batches_as_requests_are_not_paired_backwards(at):
    for start in (0, 10, 20):
        serve(at, start, start + 1)
        at(start + 2)
        with timeline.request(0):
            at(start + 5)
    result = first()
    assert result["unpaired"] == {"requests": 3, "receipts": 0, "batch_keys": 3}
    assert not any(result["stages_s"].values()) and len(result["notes"]) == 3


def test_stamps_inside_the_batch_give_no_negative_stage(at):
    for start in (0, 10, 20):
        request, batch = timeline.request(0), timeline.batch([0])
        for after, step in enumerate((request.__enter__, batch.__enter__)):
            at(start + after)
            step()
        at(start + 2)
        timeline.received(0)
        for after, span in ((4, request), (6, batch)):
            at(start + after)
            span.__exit__(None, None, None)
    result = first()
    means = {name: times["mean"] for name, times in result["stages_s"].items() if times}
    assert means == {"forward": pytest.approx(0.003), "to_observer": 0}
    assert result["clock"]["out_of_order"] == 0 and result["agent latency (seconds)"] is None


def test_the_window_holds_the_last_training_step_and_says_so(at, command):
    work(at, "load", 0, 50)
    for start in (100, 200, 300):
        serve(at, start, start + 30)
        work(at, "train", start + 40, start + 100)
    work(at, "wait", 400, 900, idle=True)
    result = first()
    assert result["window_s"] == pytest.approx(0.3)
    assert list(result["agent_time"].values()) == [
        *(pytest.approx(0.3), pytest.approx(0.6), None, pytest.approx(0.1))
    ]
    assert "Window: 300 ms, from the first batch" in command("report", "tl").out
    assert result["window"]["ends_with"] == "`train`"


@pytest.mark.parametrize(
    ("device", "busy", "code"),
    [
        ("xpu", 0.9, "device_shared"),
        ("xpu:0", 0.9, "device_shared"),
        ("xpu:1", 0.3, "idle_in_span"),
    ],
)
def test_a_span_on_the_model_s_device_keeps_it_busy(at, device, busy, code):
    with timeline.span("everything", device=device):
        for start in (0, 100, 200):
            serve(at, start, start + 30, device="xpu:0")
            at(start + 40)
            with timeline.span("train", device=device):
                work(at, "backward", start + 50, start + 100, device=device)
    result = first()
    assert result["agent_time"]["forward"] == pytest.approx(busy) and codes(result)[0] == code
    assert total(result["agent_time"]) == pytest.approx(1)
    shares = [(span["name"], round(span["share"], 6)) for span in result["device_spans"]]
    assert shares == ([("train", 0.6)] if code == "device_shared" else [])


@pytest.mark.parametrize(("visible", "busy"), [("3", 0.9), ("2", 0.3)])
def test_a_trainer_s_gpu_is_known_by_its_real_number(at, monkeypatch, visible, busy):
    monkeypatch.setattr("bench.timeline.writer.Writer.begin_on_device", lambda *_: None)
    for name, devices in (("server", "2,3"), ("trainer", visible)):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", devices)
        timeline.start(name, folder="tl")
        for start in (0, 100, 200):
            if name == "server":
                serve(at, start, start + 30, device="cuda:1")
            else:
                work(at, "train", start + 40, start + 100, device="cuda:0")
    assert first()["agent_time"]["forward"] == pytest.approx(busy)


def test_work_between_all_batches_is_told_to_alternate(at):
    for start in range(0, 300, 10):
        serve(at, start, start + 2)
        work(at, "envs", start + 2, start + 10)
    assert "`envs` and the model take turns" in first()["findings"][0]["text"]


def test_a_long_recording_s_trace_is_capped_and_its_figures_are_not(at, monkeypatch, command):
    monkeypatch.setattr("bench.analysis.view.REQUESTS", 4)
    monkeypatch.setattr("bench.analysis.view._LONGEST", 1)
    monkeypatch.setattr("bench.cli.report.SLOW_BYTES", 0)
    for start in range(0, 500, 10):
        exchange(at, start, ("w", 1))
        work(at, "step", start + 8, start + 9)
    work(at, "train", 500, 600)
    timeline.stop()
    done = command("report", "tl")
    assert done.err == "reading the recordings\nanalysing\n"
    events = json.loads(Path("tl/trace.json").read_text())["traceEvents"]
    shown = Counter(event["name"] for event in events if event["ph"] == "X")
    assert (shown["request"], shown["step"], shown["train"]) == (4, 3, 1)
    (result,) = written("tl")["benchmark_results"]
    assert result["requests"] == 50 and "4 of the 50 requests and 4 of the 51" in result["notes"][0]


def test_batches_with_other_keys_get_a_note_and_skip_applies_to_a_lone_server(at):
    for start in (0, 10, 20):
        at(start)
        with timeline.request(start):
            at(start + 8)
            timeline.received(start)
            with timeline.batch(["other"]):
                at(start + 9)
    assert "match no batch" in loaded()["benchmark_results"][0]["notes"][0]
    timeline.start("p", folder="lone")
    for start, end in ((0, 50), (50, 51), (52, 53)):
        at(start)
        with timeline.batch([1]):
            at(end)
    timeline.stop()
    assert bench.load("lone", skip=1)["benchmark_results"][0]["window_s"] == 0.003


def test_what_was_not_recorded_is_null(at):
    exchange(at, 0, ("w", 1), receipt=False)
    result = loaded()["benchmark_results"][0]
    assert result["stages_s"]["queue"] is result["agent_time"]["filling"] is None
    assert result["agent latency (seconds)"] is None and result["agent_time"]["forward"] == 0.5
    assert total(result["agent_time"]) == 1


def test_a_span_around_everything_is_no_cause_of_idleness(at):
    with timeline.span("whole"):
        for start in range(0, 90, 30):
            exchange(at, start, ("w", 1))
            with timeline.span("train"):
                at(start + 29)
    result = loaded()["benchmark_results"][0]
    assert [span["name"] for span in result["idle_spans"]] == ["train"]
    assert result["agent_time"]["host"] == pytest.approx(63 / 89)


def test_a_loop_s_durations_gaps_and_idle_time(at):
    for iteration, start in enumerate((0, 100, 110, 120)):
        at(start)
        with timeline.span("wait", idle=True, iteration=iteration):
            at(start + 3)
        at(start + 4)
        with timeline.span("work"):
            at(start + 10)
    spans = loaded(skip=1)["spans"]
    wait, work = spans["names"]
    assert (work["count"], work["duration_s"]["max"], work["gap_s"]["mean"]) == (3, 0.006, 0.001)
    assert wait["gap_s"]["max"] == 0.09
    assert list(spans["iterations"][0].values()) == [
        "p",
        3,
        *map(pytest.approx, (0.01, 0.007, 0.003)),
    ]


@ALSO_IN_PERFETTO
def test_the_self_play_example(in_perfetto, command):
    launch("tl", launcher=[sys.executable, ROOT / "examples/recorded_self_play.py"])
    done = command("report", "tl")
    (result,) = written("tl")["benchmark_results"]
    assert (
        result["requests"] == 2000 and result["clock"]["out_of_order"] == 0 and not result["notes"]
    )
    assert "idle_in_span" in codes(result) and "`train` in server" in done.out
    if in_perfetto:
        assert perfetto("tl/trace.json", "select count(*) as n from flow") == [[{"n": 4000}]]
    with subprocess.Popen(
        [*LOCAL, "report", "tl", "--events"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as dump:
        assert dump.stdout.readline().startswith(b"time_s")
        dump.stdout.close()
        assert dump.stderr.read() == b"" and dump.wait() == 0


@pytest.mark.soak
def test_the_pipeline_example(command):
    launch("tl", launcher=[sys.executable, ROOT / "examples/recorded_pipeline.py"])
    done = command("report", "tl", "--skip", 3)
    spans = written("tl")["spans"]
    assert {row["count"] for row in spans["names"]} == {27} and len(spans["iterations"]) == 2
    assert (
        written("tl")["benchmark_results"][0]["requests_per_s"] is None and "backward" in done.out
    )
    assert perfetto("tl/trace.json", "select count(*) as n from slice") == [[{"n": 270}]]


def record_rounds(at, learner=True, wraps_requests=False):
    """In each 100 ms a worker thinks for 2, waits 8 for a reply, and is blocked for 90."""
    timeline.start("worker", folder="tl")
    for start in range(0, 2000, 100):
        at(start + 2)
        with timeline.span("asking", idle=wraps_requests), timeline.request(start):
            at(start + 10)
        with timeline.span("put", idle=True):
            at(start + 100)
    timeline.start("server", folder="tl")
    for start in range(0, 2000, 100):
        at(start + 3)
        with timeline.batch([start]):
            at(start + 9)
    timeline.start("learner", folder="tl")
    for start in range(0, 2000, 100) if learner else []:
        at(start)
        with timeline.span("iteration"):
            with timeline.span("load"):
                at(start + 15)
            with timeline.span("train"):
                at(start + 100)


@pytest.mark.parametrize("wraps_requests", [False, True])
def test_workers_that_are_blocked_name_the_process_and_span_that_they_wait_for(wraps_requests, at):
    record_rounds(at, wraps_requests=wraps_requests)
    result = first()
    shares = {"thinking": 0.02, "awaiting_reply": 0.08, "blocked": 0.9}
    assert result["observer_time"] == pytest.approx(shares, abs=0.002)
    assert result["think_s"]["mean"] == pytest.approx(0.002)
    assert codes(result)[0] == "learner_bound" and "observer_bound" not in codes(result)
    assert "learner is busy, most of all in `train`" in result["findings"][0]["text"]
    assert "Add workers" not in str(result["findings"])


def test_blocked_workers_with_no_recorded_cause_are_not_told_to_multiply(at):
    record_rounds(at, learner=False)
    assert codes(first()) == ["workers_blocked", "short_run"]


def test_a_learner_that_takes_the_smaller_turn_in_several_spans_leaves_the_server_its_finding(at):
    timeline.start("worker", folder="tl")
    for start in range(0, 2000, 100):
        at(start)
        with timeline.request(start):
            at(start + 70)
        with timeline.span("put", idle=True):
            at(start + 100)
    timeline.start("server", folder="tl")
    for start in range(0, 2000, 100):
        at(start + 1)
        with timeline.batch([start]):
            at(start + 69)
    timeline.start("learner", folder="tl")
    for start in range(0, 2000, 100):
        at(start + 70)
        for name, end in (("forward", 78), ("backward", 91), ("step", 100)):
            with timeline.span(name):
                at(start + end)
    result = first()
    assert codes(result) == ["device_bound", "waiting_for_steps", "short_run"]
    assert result["blocked_by"]["name"] == "backward"
    assert result["blocked_by"]["share"] == pytest.approx(1)
