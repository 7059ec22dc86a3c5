import subprocess
import sys

import pytest

import bench
from bench import timeline
from bench.analysis.read.pairing import _pairs
from bench.timeline import recorder
from tests.browser import perfetto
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


def test_a_clock_bound_does_not_shift_the_pairs():
    sends = [(start, start + 10, row) for row, start in enumerate((0, 10, 20))]
    pairs = _pairs(sends, [(11, 0, 1), (21, 0, 2)], is_whole=False, slack=5)
    assert [(send[2], row) for send, _, row in pairs] == [(1, 1), (2, 2)]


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


def test_a_span_around_everything_is_no_cause_of_idleness(at):
    with timeline.span("whole"):
        for start in range(0, 90, 30):
            exchange(at, start, ("w", 1))
            with timeline.span("train"):
                at(start + 29)
    result = loaded()["benchmark_results"][0]
    assert [span["name"] for span in result["idle_spans"]] == ["train"]
    assert result["agent_time"]["host"] == pytest.approx(42 / 68)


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


def test_the_self_play_example(command):
    launch("tl", launcher=[sys.executable, ROOT / "examples/recorded_self_play.py"])
    done = command("report", "tl")
    (result,) = written("tl")["benchmark_results"]
    assert (
        result["requests"] == 2000 and result["clock"]["out_of_order"] == 0 and not result["notes"]
    )
    assert "idle_in_span" in codes(result) and "`train` in server" in done.out
    assert perfetto("tl/trace.json", "select count(*) as n from flow") == [[{"n": 4000}]]
    with subprocess.Popen(
        [*LOCAL, "report", "tl", "--events"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as dump:
        assert dump.stdout.readline().startswith(b"time_s")
        dump.stdout.close()
        assert dump.stderr.read() == b"" and dump.wait() == 0


def test_the_pipeline_example(command):
    launch("tl", launcher=[sys.executable, ROOT / "examples/recorded_pipeline.py"])
    done = command("report", "tl", "--skip", 3)
    spans = written("tl")["spans"]
    assert {row["count"] for row in spans["names"]} == {27} and len(spans["iterations"]) == 2
    assert (
        written("tl")["benchmark_results"][0]["requests_per_s"] is None and "backward" in done.out
    )
    assert perfetto("tl/trace.json", "select count(*) as n from slice") == [[{"n": 270}]]
