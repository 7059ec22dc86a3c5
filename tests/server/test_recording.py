"""`bench.Server(record=...)`, with real processes."""

import multiprocessing
import os
import resource
import signal
import threading

import pytest

import bench
from bench import timeline
from tests.launching import codes
from tests.server.clients import RAISE, STAMPED, ask, state, weights

FORK = multiprocessing.get_context("fork")


def result_of(folder):
    (result,) = bench.load(folder)["benchmark_results"]
    return result


def test_a_client_that_asks_now_and_then_makes_batches_wait_until_the_remedy_is_followed(capfd):
    def record(folder, rounds, **settings):
        with bench.Server(STAMPED, record=folder, **settings) as server:
            rare, busy = server.client(), server.client()
            for _ in range(rounds):
                ask(rare, count=1), ask(busy, count=3)
        return result_of(folder)

    before = record("before", 40, max_wait_ms=10)
    (finding,) = (each for each in before["findings"] if each["code"] == "waiting_to_fill")
    assert before["batches"] == 160 and before["stages_s"]["queue"]["p50"] >= 0.01
    assert capfd.readouterr().err.count('Try max_wait_ms="auto" in place of 10.') == 1
    after = record("after", 40, **finding["changes"])
    assert "waiting_to_fill" not in codes(after) and after["stages_s"]["queue"]["p50"] < 0.005


def test_a_recording_has_stages_and_updates_beside_the_user_s_own():
    timeline.start("learner", "own")
    try:
        with bench.Server(STAMPED, record="tl") as server:
            infer = server.client()
            ask(infer, count=7)
            workers = [FORK.Process(target=ask, args=(infer, x, 50)) for x in (100, 200)]
            for version, worker in enumerate(workers, 1):
                worker.start()
                with timeline.span("train"):
                    server.update(weights(version))
            for worker in workers:
                worker.join(60)
    finally:
        timeline.stop()
    report = bench.load("tl")
    (result,) = report["benchmark_results"]
    assert result["requests"] == 107 and not result["notes"]
    assert 0.0002 < result["stages_s"]["forward"]["p50"] < 0.1 and result["stages_s"]["queue"]
    assert result["clock"]["out_of_order"] == 0
    for content, name in ((report, "update"), (bench.load("own"), "train")):
        assert [(span["name"], span["count"]) for span in content["spans"]["names"]] == [(name, 2)]


@pytest.mark.parametrize("transport", ["tcp", pytest.param("shm", marks=pytest.mark.soak)])
def test_a_killed_client_loses_nothing_and_writes_nothing(transport, command):
    def ask_and_die(infer):
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        ask(infer, count=3)
        assert threading.active_count() == 1
        os.kill(os.getpid(), signal.SIGKILL)

    with bench.Server(STAMPED, transport=transport, observers=1, record="tl") as server:
        worker = FORK.Process(target=ask_and_die, args=(server.client(),))
        worker.start()
        worker.join(60)
        infer = server.client()
        ask(infer, count=5)  # in the same slot
        server.add("old", STAMPED), server.update(weights(1), "old")
        with pytest.raises(bench.ModelError):
            infer(state(0, RAISE))
        ask(infer.using("old"), count=2)
        server.remove("old")
    result = result_of("tl")
    assert worker.exitcode == -signal.SIGKILL and result["requests"] == 10
    assert not any(result["unpaired"].values()) and not result["clock"]["out_of_order"]
    assert [note.split(".")[0] for note in result["notes"]] == [
        "The model raised for 1 of the 11 requests to agent"
    ]
    events = command("report", "tl", "--events").out
    assert events.count('request\tmodel="old" version=1') == 2
