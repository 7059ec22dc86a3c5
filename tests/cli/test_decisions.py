import json
from pathlib import Path

import numpy as np
import pytest

from bench.plan.curve import read_curve
from bench.store.curve import Curve
from tests.launching import NO_RPC, QUICK, USERS, Launch, launch, sim, site, written

SHORT = ("--duration_s", 0.5, "--warmup_s", 0.05, "--run_dir", "run")


def test_forward_ends_its_table_where_memory_does_and_its_curve_replays(measuring_command, measure):
    model = ("--model", f"{USERS}:small_memory", "--model_args", '{"most": 20}', "--state_size", 4)
    done = measuring_command(
        "forward", *model, "--observers", 2, "--run_dir", "fwd", "--device", "cpu"
    )
    found = written("fwd")["forward"]
    assert [row["batch_size"] for row in found["rows"]] == [1, 4, 16] and found["rows"][0][
        "speedup"
    ] == 1
    assert found["out_of_memory_at"] == 64 and "Out of memory at batch 64" in done.out
    assert (found["supply"], found["supply_reaches_it"]) == (2, False)
    served = [row["served_us"] for row in found["rows"]]
    assert read_curve("fwd/curve.yaml").forward_us == pytest.approx(served, abs=0.01)
    assert all(0 < row["host_us"] <= row["served_us"] for row in found["rows"])
    assert len(read_curve("fwd/curve.yaml").host_us) == 3
    assert measuring_command("report", "fwd").out == done.out
    replay = measure("--device", "sim:fwd/curve.yaml", "--observers", 1, "--in_flight", 20, *QUICK)
    assert "small_memory" in replay.out and "extrapolated" in replay.out


def test_forward_stops_short_of_a_size_that_would_count_as_a_hang(measuring_command):
    model = ("--model", f"{USERS}:burning", "--model_args", '{"ms": 2}', "--timeout_s", 2)
    measuring_command("forward", *model, "--batch_sizes", "1,1000", "--run_dir", "run")
    assert written("run")["forward"]["too_slow_at"] == 1000 and written("run")["complete"]


def test_a_curve_holds_mean_costs_and_names_its_model(measuring_command):
    model = ("--model", f"{USERS}:every_tenth_is_slow", "--state_size", 4)
    done = measuring_command("forward", *model, "--batch_sizes", 1, "--run_dir", "run")
    curve = read_curve("run/curve.yaml")
    assert curve.forward_us[0] >= 290 and "The calls are uneven" in done.out
    assert (curve.state, curve.reply, curve.parameters) == ("float32[4]", "float32[]", 0)


@pytest.mark.soak
def test_forward_finds_a_step_between_two_sizes(measuring_command):
    model = ("--model", f"{USERS}:stepping", "--state_size", 4)
    measuring_command("forward", *model, "--batch_sizes", "16,64", "--run_dir", "run")
    assert written("run")["forward"]["steps"] == [44] and written("run")["complete"]
    assert read_curve("run/curve.yaml").sizes == [16, 44, 45, 64]


@pytest.mark.soak
def test_forward_needs_no_rpc(tmp_path):
    without = site(tmp_path, NO_RPC)
    done = launch("forward", "--model", "noop", "--batch_sizes", 1, "--run_dir", "run", env=without)
    assert len(done.report()["forward"]["rows"]) == 1


def advice_of(measure, *flags):
    """The advice, and each row's states/s."""
    advice = measure("advise", *SHORT, *flags).report()["advice"]
    return advice, {row["setup"]: row["states_per_s"] for row in advice["rows"]}


def test_advise_says_server_for_a_costly_model(measure, virtual):
    """Two workers think for 2 ms. A batch takes 10 ms on their CPUs, and 3 ms on the device."""
    virtual.cpu = Curve("slow", [1], [10_000])
    flags = ("--observers", 2, "--think_ms", 2, "--device", sim(".", 3), "--duration_s", 4)
    advice, rates = advice_of(measure, *flags)
    expected = {
        "in each worker (cpu)": 2 / 0.012,
        "in each worker (cpu), 16 games": 32 / 0.042,
        "in one process (cpu), 2 games": 2 / 0.014,
        "rpc server, wait 10 ms": 2 / 0.006,
        "shm server, wait 10 ms": 2 / 0.005,
        "shm server, overlap": 1 / 0.003,
        "shm server, no wait, 16 games": 2 / 0.002,
    }
    assert {setup: rates[setup] for setup in expected} == pytest.approx(expected, rel=0.01)
    assert advice["verdict"] == "server" and "runs at 2.40 times the rate" in advice["text"]
    assert advice["ceiling_states_per_s"] == pytest.approx(1000, rel=0.001)
    assert "--transport shm --max_wait_ms 0" in advice["best_flags"]
    assert max(row["repeats"] for row in advice["rows"]) == 3  # the fewest that can settle it


@pytest.mark.parametrize(("cpu_ms", "verdict"), [(2.85, "local"), (3, "tie"), (3.15, "server")])
def test_advise_s_verdict_turns_where_the_two_devices_cost_the_same(
    cpu_ms, verdict, measure, virtual
):
    virtual.cpu = Curve("cpu", [1], [cpu_ms * 1000])
    virtual.slowdown = lambda point, repeat, batch: (1, 1.01, 0.99)[repeat % 3]
    advice, _ = advice_of(measure, "--observers", 2, "--device", sim(".", 3), "--repeats", 3)
    assert advice["verdict"] == verdict


def test_advise_with_real_workers_runs_only_what_they_allow(tmp_path, measure):
    done = measure(
        *("advise", *SHORT, "--duration_s", 0.2, "--repeats", 1, "--device", sim(tmp_path, 3)),
        *("--worker", f"{USERS}:chatty_worker", "--observers", 2),
    )
    advice = done.report()["advice"]
    assert "simulated flat 3 ms" in advice["text"]
    assert {row["change"] for row in advice["rows"]} == {"nothing", "add a server"}
    assert 100 < advice["ceiling_states_per_s"] <= 1000  # two workers that each sleep 2 ms
    assert "could not check" in advice["assumed"] and done.report()["complete"]
    assert "your worker's loop blocks" in " ".join(advice["not_measured"])
    assert len(done.out.splitlines()) <= 34  # and four that name the files
    assert (advice["server_lines"] in done.out) == advice["recommends_server"]
    assert "observers=2" in advice["server_lines"]


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_advise_says_local_for_the_default_model_and_two_workers():
    done = Launch("advise", "--observers", 2, "--run_dir", "run").finish(0, 380)
    assert done.report()["advice"]["verdict"] == "local"


def answer_of(printed):
    return printed.out.rpartition("\n\n")[2]


def timed(measure, folder, ms, repeats):
    """The steps are counted, so that a stall delays too few of them to move the p95."""
    flags = ("--observers", 2, "--transport", "shm", "--episodes", 1, "--steps", 80)
    device = ("--device", sim(".", ms), "--warmup_s", 0)
    measure(*flags, *device, "--repeats", repeats, "--run_dir", folder)


def test_compare_finds_a_slower_device_and_names_its_stage(measure, virtual, command):
    virtual.slowdown = lambda point, repeat, batch: (1, 1.01, 0.99)[repeat]
    timed(measure, "old", 5, repeats=3)
    timed(measure, "new", 5.75, repeats=3)
    command("report", "new")
    worse = command("compare", "old", "new/report.json", "--markdown", "--run_dir", "c", code=1)
    assert worse.out.startswith("**Regression**")
    assert "throughput changed by -13% and p95 by +15%" in worse.out
    assert "`forward` grew from 5.00 ms to 5.75 ms" in worse.out
    assert "flat 5 ms -> flat 5.75 ms" in worse.out and "|:--" in worse.out
    assert json.loads(command("report", "c", "--json").out) == written("c")
    assert answer_of(command("compare", "new", "old")).startswith("No regression")
    for repeat in sorted(Path("old/raw").iterdir())[1:]:
        repeat.unlink()
    assert answer_of(command("compare", "old", "new", code=3)).startswith("Inconclusive")


@pytest.mark.parametrize(
    ("slower", "noise", "code"),
    [(1, 0.02, 0), (1.08, 0.002, 0), (1.1, 0.002, 3), (1.12, 0.002, 1), (1.12, 0.1, 3)],
)
def test_compare_s_verdict_turns_at_the_tolerance(slower, noise, code, measure, virtual, command):
    """The default tolerance is 10%. Both sides have the same five factors of noise."""
    factors = np.exp(noise * np.array([0, 1, -1, 2, -2]))
    virtual.slowdown = lambda point, repeat, batch: factors[repeat]
    timed(measure, "old", 5, repeats=5)
    timed(measure, "new", 5 * slower, repeats=5)
    command("compare", "old", "new", code=code)


@pytest.mark.soak
@pytest.mark.parametrize("pair", range(10))
def test_identical_runs_never_regress_and_a_slower_device_always_does(pair, measure):
    timed(measure, "a", 5, 5), timed(measure, "b", 5, 5), timed(measure, "slower", 6.5, 5)
    assert Launch("compare", "a", "b").process.wait() in (0, 3)
    launch("compare", "a", "slower", code=1)
