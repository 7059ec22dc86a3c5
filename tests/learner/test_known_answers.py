"""A whole training loop on the virtual clock, where every figure is known in advance."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from bench.learner.queue import TrainingQueue
from bench.plan.settings import Point
from bench.store.curve import Curve
from tests.launching import codes, written

# Four observers think for 1 ms and wait 1 ms for the model, so they can play 2,000 states/s.
LOOP = "--observers 4 --transport shm --think sleep --think_ms 1 --duration_s 2 --train_batch 100"


@pytest.fixture
def loop(virtual, measure):
    virtual.cpu = Curve("flat", [1, 1024], [1000, 1000])
    return lambda words: measure(*LOOP.split(), *words.split())


@pytest.mark.parametrize(
    "words",
    [
        "--observers 16",
        "--observers 16 --transport local",
        "--observers 16 --agents 2 --transport tcp",
        "--observers 4 --in_flight 8 --think parallel",
        "--observers 3 --states_per_request 7 --in_flight 2 --think_ms 0 --overlap True",
        "--observers 2 --states_per_request 250 --think_ms 0",
    ],
)
def test_a_slow_learner_sets_the_rate(words, loop):
    (result,) = loop(f"--train_ms 0.2 --max_wait_ms 0 {words}").results()
    assert result["learner"]["trained_per_s"] == pytest.approx(5000, rel=0.05)
    assert result["states_per_s"] == pytest.approx(5000, rel=0.05)
    assert codes(result)[0] == "learner_bound" and result["observer_time"]["blocked"] > 0
    assert sum(result["observer_time"].values()) == pytest.approx(1)


@pytest.mark.parametrize("queue", [1, 2, 7])
def test_a_full_queue_is_the_lag_and_blocked_time_is_neither_thinking_nor_latency(queue, loop):
    (result,) = loop(f"--train_ms 2 --train_queue {queue} --max_wait_ms 0").results()
    assert result["learner"]["lag"] == {"mean": queue, "p95": queue, "max": queue}
    # A step takes 200 ms, in which each observer plays its 25 states in 50.
    shares = {"thinking": 0.125, "awaiting_reply": 0.125, "blocked": 0.75}
    assert result["observer_time"] == pytest.approx(shares)
    assert result["think_s"]["p95"] == result["observer latency (seconds)"]["max"] == 0.001
    assert result["no_requests_while"]["blocked"] == pytest.approx(0.75)
    wanted = {"observers": 2} | ({"train_queue": 1} if queue > 1 else {})
    assert result["findings"][0]["changes"] == wanted


def test_a_fast_learner_holds_nobody_up(loop):
    (result,) = loop("--train_ms 0.1").results()
    learner = result["learner"]
    assert learner["trained_per_s"] == pytest.approx(2000) and "learner_bound" not in codes(result)
    assert learner["busy_share"] == pytest.approx(0.2) and not result["observer_time"]["blocked"]
    assert learner["lag"]["mean"] == pytest.approx(0.2, abs=0.04) and learner["lag"]["max"] == 1


@pytest.mark.parametrize("transport", ["shm", "local"])
def test_taking_turns_has_no_lag_and_a_round_costs_the_sum(transport, loop, virtual):
    virtual.update_us = 5000
    (result,) = loop(f"--train_ms 0.7 --train_queue 0 --transport {transport}").results()
    learner = result["learner"]
    assert learner["trained_per_s"] == pytest.approx(100 / (0.050 + 0.070 + 0.005))
    assert learner["lag"]["max"] == 0 and learner["update_pause_s"] == pytest.approx(0.005)
    assert learner["p95_training_s"] is None and learner["p95_otherwise_s"] == pytest.approx(0.001)
    assert result["findings"][0]["changes"] == {"train_queue": 1}


@pytest.mark.parametrize(
    "words",
    ["--states_per_request 7", "--in_flight 9", "--observers 7 --think parallel --in_flight 30"],
)
def test_taking_turns_has_no_lag_whatever_the_sizes(words, loop):
    (result,) = loop(f"--train_ms 0.7 --train_queue 0 {words}").results()
    assert result["learner"]["lag"]["max"] == 0
    assert result["states_per_s"] == pytest.approx(result["learner"]["trained_per_s"])


def test_the_window_holds_whole_steps_however_short_it_was_asked_to_be(loop):
    (result,) = loop("--train_ms 10 --duration_s 0.01 --warmup_s 0").results()
    assert result["learner"]["steps"] == 3 and result["learner"]["lag"]["mean"] == 2
    assert result["window_s"] == pytest.approx(3) and result["states_per_s"] == pytest.approx(100)


@pytest.mark.parametrize("games", [3, 11, 16])
def test_a_few_uneven_steps_give_the_rate_that_lasts(games, loop):
    words = f"--train_ms 0.01 --think_ms 50 --transport local --in_flight {games} --duration_s 0.1"
    (result,) = loop(words).results()
    assert result["learner"]["trained_per_s"] == pytest.approx(4 / 0.05, rel=0.03)


def test_no_remedy_promises_more_than_the_learner_can_take(loop):
    (free,) = loop("--train_ms 0.1 --run_dir free").results()
    (bound,) = loop("--train_ms 0.44").results()
    assert bound["learner"]["busy_share"] == pytest.approx(0.88)
    assert free["findings"][0]["changes"] and not bound["findings"][0]["changes"]


def test_frequent_updates_are_not_blamed_on_the_agent_s_own_work(loop, virtual):
    virtual.update_us = 6000
    (result,) = loop("--train_ms 0.01 --train_batch 8").results()
    assert "frequent_updates" in codes(result) and "agent_bound" not in codes(result)


def test_the_trace_has_steps_updates_and_blocked_time(loop, virtual):
    virtual.update_us = 500
    loop("--train_ms 2").write_files()
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    lengths = {each["name"]: each["dur"] for each in events if each["ph"] == "X"}
    assert (lengths["train"], lengths["update"]) == (200_000, 500)
    assert {"blocked on the learner", "publish", "forward"} <= lengths.keys()


@given(st.data())
def test_the_queue_stays_bounded_and_never_stalls(data):
    draw = data.draw
    point = Point(
        observers=draw(st.integers(1, 6)),
        in_flight=draw(st.integers(1, 3)),
        train_batch=draw(st.integers(1, 40)),
        train_queue=draw(st.integers(0, 3)),
    )
    queue, played, trained = TrainingQueue(point), [0] * point.observers, 0
    for _ in range(60):
        if queue.grant():
            assert sum(played) - trained < (1 + point.train_queue) * point.train_batch
        able = [n for n, allowed in enumerate(queue.allowed) if allowed > played[n]]
        who = draw(st.sampled_from(able + ["learner"] * bool(queue.next_batch())))
        if who == "learner":
            queue.take(states := queue.next_batch())
            queue.release(states)
            trained += states
        else:
            played[who] = queue.allowed[who] + draw(st.integers(0, 3))
            queue.add(who, played[who])
        assert trained <= sum(played)


@pytest.mark.parametrize("depth", [1, 2])
def test_observers_that_play_nothing_keep_no_room_from_one_that_does(depth):
    queue = TrainingQueue(Point(observers=4, train_batch=256, train_queue=depth))
    played = 0
    for _ in range(5):
        while queue.grant() or queue.allowed[0] > played:
            played = queue.allowed[0]
            queue.add(0, played)
        assert queue.next_batch() == 256
        queue.take(256)
        queue.release(256)
    assert played - 5 * 256 == depth * 256  # the whole queue is its own


def test_a_long_queue_that_is_still_filling_says_where_the_lag_will_end(loop):
    (short,) = loop("--train_ms 0.6 --train_queue 30 --run_dir short").results()
    (long,) = loop("--train_ms 0.6 --train_queue 30 --warmup_s 12").results()
    assert "the lag rises to 30" in short["warnings"][0] and short["learner"]["lag"]["mean"] < 10
    assert not long["warnings"] and long["learner"]["lag"]["mean"] == pytest.approx(30, abs=0.1)


def test_a_batch_that_does_not_divide_makes_nobody_wait_for_a_blocked_observer(loop):
    (result,) = loop("--train_ms 0.1 --train_queue 0 --observers 6").results()
    assert result["close_reasons"]["deadline"] == 0
    assert result["learner"]["trained_per_s"] == pytest.approx(102 / (17 * 0.002 + 0.0102))


@pytest.mark.parametrize(("train_ms", "position"), [(0.4, 0), (0.14, 1)])
def test_of_two_remedies_the_one_that_gains_more_comes_first(train_ms, position, loop):
    """Playing a batch takes 50 ms, and training on it 40 or 14."""
    (result,) = loop(f"--train_ms {train_ms} --train_queue 0").results()
    assert codes(result).index("waiting_for_steps") == position
    assert all(finding["changes"] for finding in result["findings"][:2])


@pytest.fixture
def verdict(virtual, measuring_command):
    virtual.cpu = Curve("flat", [1, 1024], [1000, 1000])

    def of(command, words):
        shared = LOOP.replace("--transport shm", "").replace("--duration_s 2", "--duration_s 0.3")
        out = measuring_command(command, *shared.split(), *words.split(), "--run_dir", "run").out
        return " ".join(out.split()), written("run")

    return of


def test_advise_says_that_a_server_does_not_matter_and_fewer_workers_would_do(verdict):
    out, report = verdict("advise", "--train_ms 2")
    advice = report["advice"]
    assert advice["text"].startswith("Use only 2 worker(s), with no server")
    assert "A server does not matter here" in out and "Taking turns is slower" in out
    assert "The learner limits the rate" in advice["text"] and "gives 0.8" in out
    assert advice["rows"][0]["trained_per_s"] == pytest.approx(500) and " lag " in out
    assert "--observers 2 --transport local" in advice["best_flags"] and "bench.Server" not in out


@pytest.mark.parametrize(
    ("words", "opening"),
    [
        (
            "--train_ms 0.5 --train_queue 0 --think_ms 20 --train_ms 5",
            "train while the workers play",
        ),
        ("--train_ms 0.01 --think_ms 50", "take turns"),
    ],
)
def test_advise_says_whether_to_take_turns(words, opening, verdict):
    text = verdict("advise", words)[1]["advice"]["text"]
    assert opening in text.partition(":")[0].lower()


def test_advise_s_train_ms_alone_starts_no_learner(virtual, measure):
    report = measure("advise", "--train_ms", 1, "--duration_s", 0.1, "--observers", 2).report()
    assert report["advice"]["rows"][0]["loop_ratio"] == 1
    assert not any(result["learner"] for result in report["benchmark_results"])


def test_tune_ranks_by_the_trained_rate_and_says_what_does_not_matter(verdict):
    out, report = verdict("tune", "--train_ms 2 --repeats 2 --trials 4")
    assert "500 trained states/s" in out and "mean policy lag of 2.0" in out
    assert "A server does not matter here" in out and "Fewer workers would do" in out
    assert "Taking turns is slower" in out
    assert report["tune"]["gain_over_default"] == pytest.approx(1)
    assert yaml.safe_load(Path("run/best.yaml").read_text())["train_batch"] == 100
