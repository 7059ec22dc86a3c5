"""`stacked`, `submit`, `timeout_s`, a model that raises, and interrupts at any line of a call."""

import copy
import itertools
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import bench
from tests.launching import ROOT, until
from tests.server.clients import RAISE, STAMPED, state

pytestmark = pytest.mark.parametrize("shared", ["shm", "tcp"], indirect=True)
MAIN = threading.main_thread().ident


class Gate:
    """A model that doubles, and notes each state in a file. A negative one waits until `open`."""

    def __init__(self):
        self.folder = Path.cwd()

    def __call__(self, states):
        with (self.folder / "seen").open("a") as file:
            print(*states[:, 0], file=file)
        while (states < 0).any() and not (self.folder / "open").exists():
            time.sleep(0.002)
        if (states == 13).any():
            raise ValueError("unlucky")
        return states * 2

    def open(self):
        (self.folder / "open").touch()

    def seen(self):
        return [int(word) for word in (self.folder / "seen").read_text().split()]


@pytest.fixture
def gate(serve):
    model = Gate()
    model.infer = serve(model, example=np.zeros(1, int), check=False, states_per_request=4)
    yield model
    model.open()


def test_only_the_call_at_fault_fails_and_stats_count_it(shared, serve):
    name = serve(STAMPED).name

    def play(first):
        infer, failed = shared.client(name), []
        for x in range(first, first + 100):
            try:
                assert infer(state(x, RAISE * (x % 37 == 0)))[0] == x
            except bench.ModelError as error:
                assert "users_served.py" in str(error) and "the model's own bug" in str(error)
                failed.append(x)
        return failed

    with ThreadPoolExecutor(4) as threads:
        failed = list(itertools.chain(*threads.map(play, range(0, 400, 100))))
    assert failed == list(range(0, 400, 37))
    stats = until(lambda: (own := shared.stats()["models"][name])["errors"] == 11 and own)
    assert 0.0002 < stats["p50_s"] <= stats["p95_s"] and sum(stats["close_reasons"].values()) > 0


def test_threads_that_shared_a_failed_request_get_their_own_outcomes(gate):
    infer = gate.infer
    with ThreadPoolExecutor(3) as threads:
        first = infer.submit([-1])
        good, bad = threads.submit(infer, [5]), threads.submit(infer, [13])
        until(lambda: len(infer._turns._waiting) == 3)
        gate.open()
    assert (first.result(), good.result()) == (-2, 10)
    assert isinstance(bad.exception(), bench.ModelError)


def test_stacked_takes_any_number_of_states_in_any_nesting(serve):
    def model(obs, memory, prompt):
        return {"sum": obs.sum(1), "next": (memory[0] + 1, np.array(list(map(len, prompt))))}

    example = {"obs": np.zeros(3, np.float32), "memory": (np.zeros(2, np.int8),), "prompt": "go"}
    infer = serve(model, example=example, states_per_request=4)
    for count in (0, 1, 4, 11):
        obs, memory = np.arange(3.0 * count).reshape(-1, 3), np.ones((count, 2), int)
        prompts = ["é" * n for n in range(count)]
        replies = infer.stacked({"obs": obs, "memory": (memory,), "prompt": prompts})
        assert replies["sum"].tolist() == obs.sum(1).tolist() and replies["sum"].flags.c_contiguous
        assert np.array_equal(replies["next"][0], memory + 1)
        assert replies["next"][1].tolist() == list(range(count))
    good = {"obs": obs, "memory": (memory,), "prompt": prompts}
    for wrong, cause in (
        ({"obs": obs[0]}, r"has shape \(3,\), but stacked states need \(N, 3\)"),
        ({"prompt": prompts[1:]}, "'prompt' has 10 states, but the state's 'obs' has 11"),
        ({"prompt": "eleven long"}, "a list of str"),
        ({"memory": (memory * 300,)}, "int8 cannot hold"),
    ):
        with pytest.raises(bench.BadInput, match=cause):
            infer.stacked(good | wrong)


def test_a_submitted_reply_can_be_awaited_again_and_in_any_order(gate):
    infer = gate.infer
    first = infer.submit([-1])
    until(lambda: -1 in gate.seen())
    assert not first.done()
    with pytest.raises(bench.Timeout):
        first.result(timeout_s=0.01)
    gate.open()
    second, third = infer.submit([13]), infer.submit([3])
    until(third.done)
    assert third.result() == 6 and first.result() == first.result(0) == -2 and second.done()
    with pytest.raises(bench.ModelError):
        second.result()


def test_after_a_timeout_the_next_call_gets_its_own_reply(gate):
    infer = gate.infer
    assert infer([1]) == 2
    for x in (-5, 6):  # the second waits for the first, and is never sent
        with pytest.raises(TimeoutError, match=r"within timeout_s=0\.02") as raised:
            infer([x], timeout_s=0.02)
        assert isinstance(raised.value, bench.RunFailed)
    gate.open()
    assert infer([7], timeout_s=60) == 14 and gate.seen()[-3:] == [1, -5, 7]
    with pytest.raises(bench.BadInput, match="timeout_s must be"):
        infer([1], timeout_s=-1)


def test_a_large_request_that_timed_out_half_sent_is_finished_first(gate, serve):
    large = serve(lambda states: states[:, -1], example=np.zeros(1 << 20), check=False, max_batch=1)
    assert large(np.ones(1 << 20)) == 1
    for infer in (gate.infer, copy.copy(gate.infer)):  # one for each agent
        infer.submit([-1])
    with pytest.raises(bench.Timeout):
        large(np.full(1 << 20, 2.0), timeout_s=0)
    gate.open()
    assert large(np.full(1 << 20, 3.0)) == 3


@pytest.mark.parametrize("kind", [KeyboardInterrupt, TimeoutError, ConnectionResetError])
def test_a_signal_handler_s_exception_reaches_the_user(kind, gate):
    def handler(*_):
        raise kind(110, "my own deadline")

    infer, before = gate.infer, signal.signal(signal.SIGUSR1, handler)
    try:
        with ThreadPoolExecutor(1) as threads, pytest.raises(kind, match="my own deadline"):
            threads.submit(
                lambda: (
                    until(lambda: -1 in gate.seen()) and signal.pthread_kill(MAIN, signal.SIGUSR1)
                )
            )
            infer([-1])
    finally:
        signal.signal(signal.SIGUSR1, before)
    gate.open()
    assert infer([4]) == 8 and gate.seen().count(-1) == 1


def interrupted_at(step, call):
    """Raises before that step of our code: a line, or a return. Says whether it got so far."""
    steps = itertools.count()

    def trace(frame, event, argument):
        code = frame.f_code
        if not code.co_filename.startswith(str(ROOT / "bench")) or code.co_name == "<genexpr>":
            return None
        if event in ("line", "return") and next(steps) == step:
            raise TimeoutError("the user's own")
        return trace

    sys.settrace(trace)
    try:
        call()
    except TimeoutError as error:
        assert str(error) == "the user's own"
        return True
    finally:
        sys.settrace(None)
    assert next(steps) <= step, "the exception was swallowed"
    return False


CALLS = {
    "plain": lambda infer, x: infer([x]),
    "with a timeout": lambda infer, x: infer([x], timeout_s=60),
    "submitted": lambda infer, x: infer.submit([x]).result(),
    "stacked": lambda infer, x: infer.stacked(np.arange(x, x + 5)[:, None]),
    "joining": lambda infer, x: (infer.close(), infer([x])),
}


@pytest.mark.parametrize("how", CALLS)
def test_an_exception_at_any_line_of_a_call_does_no_harm(how, gate):
    infer, numbers = gate.infer, itertools.count(100, 10)
    infer([1])
    with ThreadPoolExecutor(1) as other_thread:
        for step in itertools.count():
            x, y = next(numbers), next(numbers)
            was_interrupted = interrupted_at(step, lambda x=x: CALLS[how](infer, x))
            assert other_thread.submit(infer, [y]).result(30) == 2 * y
            if not was_interrupted:
                break
    sent = [x for x in gate.seen() if x >= 100]
    assert step > 30 and len(sent) == len(set(sent))
