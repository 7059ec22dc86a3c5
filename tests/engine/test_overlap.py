"""`--overlap`: two batches under way, and figures that stay true."""

import json
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.metrics.stages import find_transit, stages
from bench.plan.curve import curve_to_yaml, read_curve
from bench.plan.settings import Point
from tests.launching import QUICK, SERVED, USERS, errors_in, sim

TIMED = ("--model", "noop", "--state_size", 4, "--duration_s", 0.5, "--warmup_s", 0.1)


def curve(text):
    Path("curve.yaml").write_text(f"name: own\n{text}")
    return "sim:curve.yaml"


def test_half_of_what_can_be_in_flight_is_the_default_batch():
    point = Point(observers=3, world_size=5, in_flight=3, states_per_request=2, overlap=True)
    assert point.batch_limit() == 10
    assert Point(overlap=True, max_batch=7).batch_limit() == 7
    assert Point(overlap=True, transport="local", in_flight=4).batch_limit() == 2


def test_every_worker_gets_its_own_answer(measure):
    """The worker asserts it."""
    done = measure(
        *("--transport", ",".join([*SERVED, "local"]), "--overlap", *QUICK, "--observers", 4),
        *("--model", f"{USERS}:echo", "--worker", f"{USERS}:check_echo"),
        *("--states_per_request", 3, "--max_wait_ms", 0),
    )
    for index, result in enumerate(done.results()):
        group = done.group(index)
        assert result["requests"] == 80 and result["clock"]["out_of_order"] == 0
        total = np.nansum([values for _, values in stages(group, find_transit(group))], axis=0)
        assert np.array_equal(total, group.requests.received - group.requests.due)


def test_every_game_gets_its_own_answer(measure):
    """The environment asserts it."""
    pytest.importorskip("gymnasium")
    done = measure(
        *("--transport", "shm,tcp,local", "--overlap", *QUICK, "--observers", 2, "--in_flight", 5),
        *("--model", f"{USERS}:counting", "--env", "tests.counting_env:Counting-v0"),
    )
    assert [result["clock"]["out_of_order"] for result in done.results()] == [0, 0, 0]


def test_waiting_for_the_device_is_queueing_and_the_trace_shows_both_batches(measure, virtual):
    """A round is two batches of 10 ms. All of it is queueing, but for one batch and the transit."""
    virtual.reply_us = 100
    flags = ("--transport", "rpc_tcp,tcp,shm", "--observers", 2, "--device", sim(".", 10))
    done = measure(*flags, *TIMED, "--overlap")
    for index, (result, transit_ms) in enumerate(zip(done.results(), (1, 0.1, 0), strict=True)):
        times = {name: stage["p50"] * 1000 for name, stage in result["stages_s"].items()}
        own = [times[name] for name in ("queue", "prepare", "forward", "reply")]
        assert own == pytest.approx([9.9 - transit_ms, 0, 10, 0.1]) and result["mean_batch"] == 1
        assert done.typical_states_per_s(index) == pytest.approx(100)  # the device never waits
        assert result["agent_time"]["forward"] == pytest.approx(1)
        assert sum(result["agent_time"].values()) == pytest.approx(1)
        assert result["host_beside_forward"] == pytest.approx(0.1 / 10, rel=0.02)
    done.write_files()
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    tracks = {event["args"]["name"] for event in events if event["name"] == "thread_name"}
    assert {name for name in tracks if name.startswith(("batches", "simulated"))} == {
        *("batches", "batches (2)", "simulated flat 10 ms")
    }


def test_a_finished_batch_does_not_wait_for_the_next_to_fill(measure, tmp_path):
    """With real transports, since each must end its sleep in time for the running batch."""
    done = measure(
        *("--transport", "rpc_tcp,tcp,shm", "--device", f"{sim(tmp_path, 5)}", "--overlap", *TIMED),
        *("--observers", 1, "--in_flight", 3, "--max_batch", 2, "--max_wait_ms", 500),
        *("--think_ms", 20, "--think", "sleep"),
    )
    for result in done.results():
        assert result["stages_s"]["reply"]["p50"] < 0.003


def test_a_batch_closes_as_late_as_keeps_the_device_fed(measure, virtual):
    """Closed at once, every other batch would hold a single request."""
    done = measure(
        *("--transport", "shm", "--device", sim(".", 20), "--overlap", *TIMED),
        *("--observers", 1, "--rate", 500, "--arrivals", "even", "--max_wait_ms", 0),
    )
    batches = done.group().batches
    steady = batches.take(done.group().inside(batches.closed))
    assert set(steady.forward_start[1:] - steady.forward_end[:-1]) == {0}
    assert set(steady.states[:-1]) == {10}  # the load ends during the last
    assert set(steady.forward_start[:-1] - steady.closed[:-1]) == {100_000}  # to wake up in


def test_launching_does_not_overlap(measure, virtual):
    device = curve("forward_us: {1: 10000}\nhost_us: {1: 8000}")
    done = measure("--transport", "shm", "--observers", 2, "--device", device, "--overlap", *TIMED)
    batches = done.group().batches
    assert set(batches.submitted - batches.gathered) == {8e6}


def test_a_curve_s_host_time_is_interpolated_and_survives_saving():
    found = read_curve(curve("forward_us: {1: 10, 3: 50, 5: 90}\nhost_us: {1: 20, 5: 40}")[4:])
    assert [found.host_cost_us(size) for size in (1, 3, 4)] == [10, 30, 35]
    Path("again.yaml").write_text(curve_to_yaml(found))
    assert read_curve("again.yaml") == found
    assert read_curve(curve("forward_us: {1: 10}")[4:]).host_cost_us(1) == 0


def test_the_profiler_sees_the_model_s_thread(measure):
    done = measure("--transport", "shm", "--observers", 2, "--overlap", "--profile", *QUICK)
    assert "aten::addmm" in [row["name"] for row in done.results()[0]["profile"]["cpu_operators"]]


@pytest.mark.parametrize(
    ("fault", "error", "line"),
    [("raise", "agent raised ValueError", "own bug"), ("hang", "agent hung", "time.sleep(1000)")],
)
def test_a_fault_in_the_model_s_thread_is_reported(fault, error, line, measuring_command):
    model = ("--model", f"{USERS}:faulty", "--model_args", json.dumps({"fault": fault}))
    model += ("--check", False)  # whose calls would bring the fault on before the load
    flags = ("--observers", 1, "--transport", "shm", "--overlap", "--timeout_s", 1)
    err = measuring_command(*model, *flags, code=1).err
    assert error in errors_in(err)[0] and line in err
