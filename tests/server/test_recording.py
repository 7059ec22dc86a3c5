"""`bench.Server(record=...)`, with real processes."""

import multiprocessing
import os
import signal

import pytest

import bench
from bench import timeline
from tests.launching import codes
from tests.server.clients import STAMPED, ask, weights

FORK = multiprocessing.get_context("fork")


def result_of(folder):
    (result,) = bench.load(folder)["benchmark_results"]
    return result


def test_an_idle_client_makes_batches_wait_until_either_remedy_is_followed():
    def record(folder, closes_idle_client=False, **settings):
        with bench.Server(STAMPED, observers=2, record=folder, **settings) as server:
            idle, busy = server.client(), server.client()
            ask(idle, count=1)
            ask(busy, count=40)
            if closes_idle_client:
                idle.close()
                ask(busy, count=40)
        return result_of(folder)

    before = record("before", closes_idle_client=True, max_wait_ms=10)
    (finding,) = (each for each in before["findings"] if each["code"] == "waiting_to_fill")
    # The agent may learn of the leaving only after one more batch.
    assert before["close_reasons"]["deadline"] in (40, 41) and before["batches"] == 81
    assert before["stages_s"]["queue"]["p95"] >= 0.01 and "close()" in finding["text"]
    after = record("after", **finding["changes"])
    assert "waiting_to_fill" not in codes(after) and after["stages_s"]["queue"]["p50"] < 0.005


def test_a_recording_has_stages_and_updates_beside_the_user_s_own():
    timeline.start("learner", "own")
    try:
        with bench.Server(STAMPED, observers=3, max_wait_ms=1, record="tl") as server:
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


@pytest.mark.soak
def test_a_killed_client_s_recording_says_that_events_may_be_missing():
    def ask_and_die(infer):
        ask(infer, count=3)
        os.kill(os.getpid(), signal.SIGKILL)

    with bench.Server(STAMPED, observers=1, record="tl") as server:
        worker = FORK.Process(target=ask_and_die, args=(server.client(),))
        worker.start()
        worker.join(60)
        ask(server.client(), count=5)  # in the same slot
    result = result_of("tl")
    assert any("last events of client may be missing" in note for note in result["notes"])
    assert result["requests"] + result["unpaired"]["batch_keys"] == 8
    assert result["unpaired"]["requests"] == result["clock"]["out_of_order"] == 0
