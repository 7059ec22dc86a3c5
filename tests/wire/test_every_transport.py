"""One suite, with real processes, for every way that a request can travel."""

import numpy as np
import pytest

from bench.analysis.metrics.stages import find_transit, stages
from tests.launching import QUICK, SERVED, USERS, codes, sim

ALL = [*SERVED, "local"]
EVERY, EVERY_SERVED = (["--transport", ",".join(names)] for names in (ALL, SERVED))


@pytest.mark.parametrize(("size", "worker"), [(3, "check_echo"), (300_000, "check_large_echo")])
def test_every_worker_gets_its_own_answer_through_bursts(size, worker, measure):
    """The worker asserts it."""
    done = measure(
        *(*EVERY, *QUICK, "--observers", 3, "--states_per_request", 5, "--max_batch", 9),
        *("--model", f"{USERS}:echo", "--model_args", f'{{"size": {size}}}'),
        *("--worker", f"{USERS}:{worker}"),
    )
    assert [result["requests"] for result in done.results()] == [60] * len(ALL)
    for index in range(len(ALL)):
        group = done.group(index)
        assert set(group.requests.states) == {1, 2, 3, 4, 5} and group.batches.states.max() <= 9


def test_every_game_gets_its_own_answer_and_the_stages_add_up(measure):
    """The environment asserts the first."""
    pytest.importorskip("gymnasium")
    done = measure(
        *(*EVERY, *QUICK, "--observers", 3, "--in_flight", 4, "--states_per_request", 2),
        *("--model", f"{USERS}:counting", "--env", "tests.counting_env:Counting-v0"),
        *("--max_batch", 10, "--agents", 2),
    )
    for index, result in enumerate(done.results()):
        group = done.group(index)
        assert result["requests"] == 60 and result["clock"]["out_of_order"] == 0
        assert result["states_per_s"] == pytest.approx(2 * result["requests_per_s"])
        total = np.nansum([values for _, values in stages(group, find_transit(group))], axis=0)
        assert np.array_equal(total, group.requests.received - group.requests.due)
    local = done.results()[-1]
    assert local["mean_batch"] == 8 and local["stages_s"]["to_agent"] is None
    assert local["agent_time"] is local["agent latency (seconds)"] is local["per_agent"] is None


def test_eight_processes_fill_a_batch_of_1024(measure):
    done = measure(
        *("--transport", "rpc,shm", "--state_size", 8, "--in_flight", 4, *QUICK),
        *("--states_per_request", 32, "--max_wait_ms", 5000),
    )
    assert [result["mean_batch"] for result in done.results()] == [1024, 1024]


def test_a_short_wait_is_honoured(measure):
    """One of two observers thinks at any time, so batches close at the deadline."""
    done = measure(
        *(*EVERY_SERVED, "--observers", 2, "--rate", 100, "--arrivals", "even"),
        *("--max_wait_ms", 0.2, "--model", "noop", "--duration_s", 0.4, "--warmup_s", 0.1),
    )
    for index in range(len(SERVED)):
        batches = done.group(index).batches
        batches = batches.take(batches.closed <= done.group(index).window[1] - 3e7)
        waits = batches.closed - batches.first_read
        assert waits.min() >= 200_000 and np.percentile(waits, 25) < 900_000  # not epoll's 1 ms


def test_a_five_millisecond_device(tmp_path, measure):
    flags = ("--observers", 4, "--batch", "False", "--duration_s", 0.2, "--warmup_s", 0.05)
    done = measure(*EVERY_SERVED, *flags, "--device", sim(tmp_path, 5))
    for index, result in enumerate(done.results()):
        batches = done.group(index).batches
        assert set(batches.forward_end - batches.forward_start) == {5_000_000}
        assert set(batches.states) == {1} and np.diff(batches.forward_end).min() >= 5_000_000
        # With requests waiting, the next starts at once, unless the machine stalls.
        assert np.diff(batches.forward_end).min() < 6_000_000
        assert sum(result["agent_time"].values()) == pytest.approx(1)
        assert result["resolved"]["simulated"]
    done.write_files()
    for name in ("report.json", "report.html", "trace.json"):
        text = (tmp_path / "run" / name).read_text()
        assert "flat 5 ms" in text and "simulated" in text.lower()
    assert "Simulated device: flat 5 ms" in done.out


def test_an_overloaded_open_loop(tmp_path, measure):
    done = measure(
        *(
            "--transport",
            "rpc,tcp,shm",
            "--observers",
            4,
            "--batch",
            "False",
            "--device",
            sim(tmp_path, 5),
        ),
        *("--rate", 400, "--in_flight", 8, "--duration_s", 1, "--warmup_s", 0.1),
    )
    for index, result in enumerate(done.results()):
        load, group = result["open_loop"], done.group(index)
        assert (
            load["offered_per_s"] == 400
            and load["achieved_per_s"] == result["requests_per_s"] <= 202
        )
        assert load["never_sent"] > 100 and codes(result)[0] == "overloaded"
        requests = group.requests.take(np.flatnonzero(group.measured))
        latency = (requests.received - requests.due)[np.argsort(requests.sent)]
        quarters = [part.mean() for part in np.array_split(latency, 4)]
        assert quarters == sorted(quarters) and quarters[-1] - quarters[0] > 0.2e9


def test_each_agent_has_its_own_device(tmp_path, measure):
    devices = f"{sim(tmp_path, 2)}+{sim(tmp_path, 6)}"
    done = measure("--agents", 2, "--observers", 4, "--device", devices, *QUICK)
    assert [agent["name"] for agent in done.results()[0]["per_agent"]] == ["agent1", "agent2"]
    batches = done.group().batches
    costs = set(zip(batches.agent, batches.forward_end - batches.forward_start))
    assert [cost for _, cost in sorted(costs)] == [2_000_000, 6_000_000]


def test_thinking_is_no_part_of_latency_and_nothing_spins(tmp_path, measure):
    done = measure(
        *("--transport", "rpc_tcp,tcp,shm,local", "--observers", 1, "--model", "noop"),
        *("--think_ms", 20, "--think", "sleep", "--in_flight", "1,2", "--max_wait_ms", 0),
        *("--duration_s", 0.4, "--warmup_s", 0.1),
    )
    for index, result in enumerate(done.results()):
        assert 0.02 <= result["think_s"]["p50"] < 0.03 and result["cpu"]["used"] < 0.5
        if result["in_flight"] == 1:
            assert result["observer latency (seconds)"]["p50"] < 0.01
        else:  # each game waits for the other's thinking
            latency = result["observer latency (seconds)"]
            assert latency["p75"] > 0.015 and latency["p50"] < 0.03
            group = done.group(index)
            on_the_way_ns = dict(stages(group, find_transit(group)))["to_observer"]
            assert np.mean(on_the_way_ns > 10e6) < 0.25  # that wait is no part of transit


@pytest.mark.soak
@pytest.mark.timeout(900)
@pytest.mark.parametrize("games", [64, 100])
def test_no_flag_is_seen_twice_in_long_bursts(games, measure):
    """Its header's number would be stale, which ends the run."""
    done = measure(
        *("--transport", "shm", "--observers", 4, "--in_flight", games, "--state_size", 64),
        *("--model", "noop", "--max_wait_ms", 0, "--duration_s", 2, "--repeats", 20),
    )
    assert done.report()["complete"]
