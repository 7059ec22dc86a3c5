"""A worker's threads, and its end."""

import gzip
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.wire.layout import Layout, Signature
from tests.exchanges import infer_from
from tests.launching import QUICK, USERS, errors_in, until
from tests.serving_in_process import WORKERS

NUMBER = Layout.of(np.int64(0))


@pytest.mark.parametrize("fails", [False, True])
def test_calls_that_wait_share_the_next_request(fails):
    sizes, may_answer = [], threading.Event()

    def exchange(states):
        sizes.append(len(states) // 8)
        assert may_answer.wait(60)
        if fails:
            raise bench.Stop
        return (np.frombuffer(states, np.int64) * 10).tobytes()

    infer = infer_from(exchange, Signature(NUMBER, NUMBER, None), 3)
    with ThreadPoolExecutor(4) as pool:
        calls = [pool.submit(infer.many, [1])]
        until(lambda: sizes)
        for states in ([2, 3], [4], [5]):
            calls.append(pool.submit(infer.many, states))
            until(lambda: len(infer._turns._waiting) == len(calls) - 1)
        may_answer.set()
    if fails:
        assert all(isinstance(call.exception(), bench.Stop) for call in calls)
    else:
        assert [call.result() for call in calls] == [[10], [20, 30], [40], [50]]
        assert sizes == [1, 3, 1]
    assert all(call.is_given_up for call in infer._turns._waiting)


def test_each_thread_gets_its_own_answer_and_all_end_with_the_run(measure):
    """The model takes its time, so that the other threads line up meanwhile."""
    done = measure(
        *("--model", f"{USERS}:echo", "--worker", f"{WORKERS}:searches", "--timeout_s", 20),
        *("--model_args", '{"sleep_ms": 10}'),
        *("--states_per_request", 3, "--observers", 2, "--transport", "shm", *QUICK),
    )
    assert done.results()[0]["requests"] == 40 and max(done.group().requests.states) == 3


def test_work_beside_a_submitted_request_is_thinking_and_no_latency(measure):
    done = measure(
        *("--worker", f"{WORKERS}:works_while_it_waits", "--model", "noop", "--observers", 1),
        *("--transport", "shm", "--episodes", 1, "--steps", 8, "--warmup_s", 0),
    )
    (result,) = done.results()
    assert result["observer latency (seconds)"]["p50"] < 0.025 < result["think_s"]["p50"]


def test_an_exception_in_a_thread_fails_the_run(measuring_command):
    done = measuring_command("--worker", f"{WORKERS}:faulty_thread", "--observers", 1, code=1)
    assert "observer2 raised KeyError" in errors_in(done.err)[0] and "own bug" in done.err


def test_a_run_that_ends_well_runs_a_worker_s_exit_handlers(measure):
    done = measure("--worker", f"{WORKERS}:leaves_things_open", "--observers", 1, *QUICK)
    assert Path("ended").read_text() == "-9"
    assert Path("plain.txt").read_bytes() == b"unflushed"
    assert gzip.decompress(Path("packed.gz").read_bytes()) == b"unflushed"
    assert not [path for path in Path("made").read_text().split() if os.path.exists(path)]
    (span,) = bench.load("recording")["spans"]["names"]
    assert span["count"] >= done.results()[0]["requests"]


@pytest.mark.soak
def test_an_exit_handler_has_a_deadline(measuring_command):
    done = measuring_command("--worker", f"{WORKERS}:never_done", "--observers", 1, *QUICK)
    assert "exit handlers of observer2 did not finish" in done.err
