"""Whole points on the virtual clock, whose figures follow from arithmetic or from theory."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.metrics.summary import summarise
from tests.launching import codes, sim

pytestmark = pytest.mark.usefixtures("virtual")
SECOND = ("--duration_s", 1, "--warmup_s", 0.1)


def stages_ms(result):
    return {name: round(stage["mean"] * 1e3, 6) for name, stage in result["stages_s"].items()}


def test_each_stage_takes_what_it_was_given(measure, virtual):
    virtual.transit_us["tcp"], virtual.reply_us = 400, 200
    flags = ("--transport", "tcp", "--observers", 1, "--think_ms", 4, "--device", sim(".", 5))
    (result,) = measure(*flags, *SECOND).results()
    assert stages_ms(result) == {
        **dict.fromkeys(("backlog", "queue", "prepare", "unread"), 0),
        **{"to_agent": 0.4, "forward": 5, "reply": 0.2, "to_observer": 0.4},
    }
    assert result["observer latency (seconds)"]["max"] == 0.006
    # The window runs from the first of 100 sends to the last reply, so it lacks one think.
    assert (result["requests"], result["window_s"]) == (100, 0.996)
    assert result["requests_per_s"] == pytest.approx(100, rel=1e-9)  # a share is a float32


def test_unbatched_requests_queue_behind_each_other_on_every_transport(measure, virtual):
    flags = ("--transport", "shm,tcp,rpc_shm,rpc_tcp", "--observers", 4, "--batch", False)
    done = measure(*flags, "--device", sim(".", 5), *SECOND)
    for result, transit_ms in zip(done.results(), (0, 0.1, 1, 1), strict=True):
        assert result["requests_per_s"] == pytest.approx(200, abs=1)
        assert stages_ms(result)["queue"] == 15 - transit_ms
        assert result["agent_time"]["forward"] == pytest.approx(1)
        assert codes(result)[0] == "device_bound" and result["findings"][0]["changes"]["batch"]
    assert "- device_bound (points 1-4;" in done.out


def test_a_second_agent_doubles_the_rate(measure):
    flags = ("--transport", "shm", "--observers", 4, "--batch", False, "--device", sim(".", 5))
    one, two = measure(*flags, "--agents", "1,2", *SECOND).results()
    assert [stages_ms(result)["queue"] for result in (one, two)] == [15, 5]
    assert two["requests_per_s"] == pytest.approx(400, abs=2)


def test_a_light_open_loop_waits_out_a_short_wait_and_is_not_overloaded(measure):
    load = ("--observers", 2, "--rate", 100, "--arrivals", "even", "--max_wait_ms", 0.2)
    (result,) = measure(*load, "--transport", "shm", "--device", sim(".", 1), *SECOND).results()
    assert result["observer latency (seconds)"]["p95"] == 0.0012 and result["requests"] == 100
    assert "keeps_up" in codes(result) and "overloaded" not in codes(result)


@pytest.mark.parametrize(
    ("rate", "mean_batch", "latency_ms"),
    [(695, 1.71, 3.146), (2086, 5.63, 4.225), (3477, 13.13, 5.902), (4868, 30.63, 9.818)],
)
def test_the_engine_is_the_batching_queue_of_theory(rate, mean_batch, latency_ms, measure):
    """Inoue, arXiv 1912.06322: Poisson arrivals, and a batch of b costs 0.1438 b + 1.8874 ms."""
    Path("line.yaml").write_text("name: V100\nforward_us: {1: 2031.2, 1024: 149138.6}")
    flags = ("--transport", "shm", "--device", "sim:line.yaml", "--max_wait_ms", 0)
    (result,) = measure(*flags, "--observers", 4, "--rate", rate, "--duration_s", 12).results()
    assert result["mean_batch"] == pytest.approx(mean_batch, rel=0.02)
    assert sum(stages_ms(result).values()) == pytest.approx(latency_ms, rel=0.02)


def test_a_slow_agent_does_not_hold_up_a_quick_one(measure, virtual):
    flags = ("--agents", 2, "--observers", 6, "--batch", False, "--duration_s", 2)
    (result,) = measure(*flags, "--device", f"{sim('.', 2)}+{sim('.', 6)}").results()
    rates = [agent["states_per_s"] for agent in result["per_agent"]]
    assert rates == pytest.approx([1 / 0.002, 1 / 0.006], rel=0.02)
    assert sum(rates) == pytest.approx(result["states_per_s"], rel=0.02)
    for agent, cost_s in zip(result["per_agent"], (0.002, 0.006), strict=True):
        busy = agent["agent_time"]["forward"]
        assert busy == pytest.approx(agent["states_per_s"] * cost_s, rel=0.02)


def test_an_open_loop_past_the_device_s_pace_is_served_at_that_pace(measure, virtual):
    flags = ("--batch", False, "--rate", 400, "--in_flight", 8, "--observers", 4, "--duration_s", 2)
    (result,) = measure("--transport", "shm", "--device", sim(".", 5), *flags).results()
    assert result["requests_per_s"] == pytest.approx(200, rel=0.005)
    assert result["open_loop"]["never_sent"] > 300


@pytest.mark.parametrize(
    "words",
    [
        "--transport shm --duration_s 2",
        "--transport shm --duration_s 2 --batch False",
        "--transport shm --duration_s 2 --max_batch 2",
        "--transport shm --duration_s 2 --batch False --think parallel",
        "--transport local --duration_s 2",
        "--transport shm --episodes 1 --steps 3 --warmup_s 0",
    ],
)
def test_slow_workers_have_their_true_rate_in_a_window_of_few_rounds(words, measure, virtual):
    """A round is 200 ms of thinking and 1 ms in the model."""
    flags = ("--observers", 4, "--think_ms", 200, "--device", sim(".", 1), *words.split())
    assert measure(*flags).results()[0]["requests_per_s"] == pytest.approx(4 / 0.201)


@pytest.mark.parametrize(
    "length",
    ["--duration_s 2", "--duration_s 2 --warmup_s 0", "--episodes 1 --steps 1 --warmup_s 0"],
)
@pytest.mark.parametrize(("observers", "games", "max_batch"), [(1, 64, 1), (4, 16, 8), (16, 1, 1)])
def test_a_full_device_has_its_true_rate_when_a_round_outlasts_the_warm_up(
    observers, games, max_batch, length, measure, virtual
):
    load = ("--observers", observers, "--in_flight", games, "--max_batch", max_batch)
    done = measure("--transport", "shm", "--device", sim(".", 72), *load, *length.split())
    assert done.results()[0]["requests_per_s"] == pytest.approx(max_batch / 0.072, rel=0.002)


@pytest.mark.parametrize(("games", "think_ms"), [(16, 100), (64, 200), (4, 900)])
def test_slow_workers_with_many_games_have_their_true_rate(games, think_ms, measure, virtual):
    load = ("--observers", 2, "--in_flight", games, "--think_ms", think_ms)
    done = measure("--transport", "shm", "--device", sim(".", 1), "--duration_s", 2, *load)
    assert done.results()[0]["requests_per_s"] == pytest.approx(2000 / think_ms, rel=0.002)


@pytest.mark.parametrize(
    "load",
    [
        "--in_flight 64 --think_ms 35",
        "--in_flight 64 --think_ms 50",
        "--in_flight 16 --think_ms 50",
        "--rate 100",
    ],
)
def test_a_queue_that_still_grows_does_not_raise_the_rate(load, measure, virtual):
    flags = ("--transport", "shm", "--observers", 1, "--max_batch", 1, "--duration_s", 2)
    done = measure("--device", sim(".", 72), *flags, *load.split())
    assert done.results()[0]["requests_per_s"] == pytest.approx(1 / 0.072, rel=0.002)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(("rate", "code"), [(5, "keeps_up"), (15, "overloaded")])
def test_a_lucky_draw_of_arrivals_does_not_hide_an_overload(rate, code, seed, measure, virtual):
    """The device can do 13.9 a second."""
    flags = ("--transport", "shm", "--observers", 1, "--max_batch", 1, "--duration_s", 2)
    done = measure("--device", sim(".", 72), *flags, "--rate", rate, "--seed", seed)
    assert codes(done.results()[0])[0] == code


def test_observers_that_never_stop_thinking_are_the_limit_beside_a_busy_device(measure, virtual):
    load = ("--observers", 1, "--in_flight", 4, "--think_ms", 100, "--max_wait_ms", 0)
    done = measure("--transport", "shm", "--device", sim(".", 72), "--duration_s", 2, *load)
    (result,) = done.results()
    assert result["agent_time"]["forward"] > 0.5
    assert codes(result)[0] == "observer_bound"


def test_emulated_workers_that_think_for_longer_than_the_run_have_their_rate(measure, virtual):
    load = ("--observers", 1, "--in_flight", 64, "--think", "parallel", "--think_ms", 3000)
    flags = ("--transport", "shm", "--max_wait_ms", 0, "--duration_s", 2)
    done = measure("--device", sim(".", 1), *flags, *load)
    assert done.results()[0]["requests_per_s"] == pytest.approx(64 / 3, rel=0.03)


@pytest.mark.parametrize(("duration_s", "within"), [(5, 0.001), (2, 0.03)])
def test_the_part_of_a_think_in_which_a_worker_starts_is_no_think_time(
    duration_s, within, measure, virtual
):
    load = ("--observers", 1, "--in_flight", 64, "--think", "parallel", "--think_ms", 3000)
    flags = ("--transport", "shm", "--max_wait_ms", 0, "--duration_s", duration_s)
    (result,) = measure("--device", sim(".", 1), *flags, *load).results()
    assert result["think_s"]["mean"] == pytest.approx(3, rel=within)
    assert result["findings"][0]["code"] == "observer_bound"


def test_games_that_start_in_turn_have_their_true_rate(measure, virtual):
    """A round is 16 times 60 ms of thinking, and then 500 ms in the model."""
    load = ("--observers", 1, "--in_flight", 16, "--think_ms", 60, "--max_wait_ms", 5000)
    done = measure("--transport", "shm", "--device", sim(".", 500), "--duration_s", 2, *load)
    assert done.results()[0]["requests_per_s"] == pytest.approx(16 / 1.46, rel=0.01)


def test_emulated_workers_have_their_true_rate_in_a_window_of_one_batch(measure, virtual):
    load = ("--observers", 1, "--in_flight", 64, "--think", "parallel", "--think_ms", 30)
    length = ("--episodes", 1, "--steps", 1, "--warmup_s", 0)
    done = measure("--transport", "shm", "--device", sim(".", 72), "--max_batch", 1, *load, *length)
    assert done.results()[0]["requests_per_s"] == pytest.approx(1 / 0.072, rel=0.01)


def test_a_pause_that_began_in_the_warm_up_stays_out_of_the_rate(measure, virtual):
    flags = ("--observers", 2, "--think_ms", 4, "--device", sim(".", 1), "--duration_s", 0.5)
    events = measure("--transport", "shm", *flags).group(0)
    for observer in set(events.requests.observer):
        first = np.flatnonzero(events.measured & (events.requests.observer == observer))[0]
        events.requests.think_start[first] -= 2e9
    assert summarise(replace(events)).requests_per_s == pytest.approx(2 / 0.005)
