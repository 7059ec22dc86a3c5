import json
from pathlib import Path

import pytest

from bench.plan.curve import read_curve
from tests.launching import QUICK, USERS, Launch, launch, measure, sim

SHORT = ("--repeats", 3, "--duration_s", 0.2, "--warmup_s", 0.05, "--run_dir", "run")


def test_forward_ends_its_table_where_memory_does_and_its_curve_replays():
    model = ("--model", f"{USERS}:small_memory", "--model_args", '{"most": 20}', "--state_size", 4)
    done = launch("forward", *model, "--observers", 2, "--run_dir", "fwd", "--device", "cpu")
    found = done.report("fwd")["forward"]
    assert [row["batch_size"] for row in found["rows"]] == [1, 4, 16] and found["rows"][0][
        "speedup"
    ] == 1
    assert found["out_of_memory_at"] == 64 and "Out of memory at batch 64" in done.out
    assert (found["supply"], found["supply_reaches_it"]) == (2, False)
    served = [row["served_us"] for row in found["rows"]]
    assert read_curve("fwd/curve.yaml").forward_us == pytest.approx(served, abs=0.01)
    assert launch("report", "fwd").out == done.out
    replay = measure("--device", "sim:fwd/curve.yaml", "--observers", 1, "--in_flight", 20, *QUICK)
    assert "small_memory" in replay.out and "extrapolated" in replay.out


def test_forward_stops_short_of_a_size_that_would_count_as_a_hang():
    model = ("--model", f"{USERS}:burning", "--model_args", '{"ms": 2}', "--timeout_s", 2)
    done = launch("forward", *model, "--batch_sizes", "1,1000", "--run_dir", "run")
    assert done.report()["forward"]["too_slow_at"] == 1000 and done.report()["complete"]


def test_advise_says_server_for_a_costly_model_and_runs_only_what_a_worker_allows(tmp_path):
    done = launch(
        *("advise", "--model", f"{USERS}:burning", "--model_args", '{"ms": 30}', *SHORT),
        *("--worker", f"{USERS}:chatty_worker", "--observers", 2, "--device", sim(tmp_path, 3)),
    )
    advice = done.report()["advice"]
    assert advice["verdict"] == "server" and "simulated flat 3 ms" in advice["text"]
    assert {row["change"] for row in advice["rows"]} == {"nothing", "add a server"}
    assert 300 < advice["ceiling_states_per_s"] <= 1000  # two workers that each sleep 2 ms
    assert "your worker's loop blocks" in " ".join(advice["not_measured"])
    assert len(done.out.splitlines()) <= 30


@pytest.mark.soak
@pytest.mark.timeout(400)
def test_advise_says_local_for_the_default_model_and_two_workers():
    done = Launch("advise", "--observers", 2, "--run_dir", "run").finish(0, 380)
    assert done.report()["advice"]["verdict"] == "local"


def timed(folder, ms, repeats=4):
    flags = ("--observers", 2, "--transport", "shm", "--duration_s", 0.3, "--warmup_s", 0.05)
    launch(*flags, "--device", sim(".", ms), "--repeats", repeats, "--run_dir", folder)


def test_compare_finds_a_slower_device_and_names_its_stage():
    timed("old", 10), timed("new", 15)
    worse = launch("compare", "old", "new/report.json", "--markdown", "--run_dir", "c", code=1)
    assert (
        worse.out.startswith("**Regression**")
        and "`forward` grew from 10.0 ms to 15.0 ms" in worse.out
    )
    assert "flat 10 ms -> flat 15 ms" in worse.out and "|:--" in worse.out
    assert json.loads(launch("report", "c", "--json").out) == worse.report("c")
    assert launch("compare", "new", "old").out.startswith("No regression")
    Path("old/raw/point1-repeat1.npz").unlink()
    Path("old/raw/point1-repeat2.npz").unlink()
    assert launch("compare", "old", "new", code=3).out.startswith("Inconclusive")


@pytest.mark.soak
@pytest.mark.parametrize("pair", range(10))
def test_identical_runs_never_regress_and_a_slower_device_always_does(pair):
    timed("a", 5, 5), timed("b", 5, 5), timed("slower", 6.5, 5)
    assert Launch("compare", "a", "b").process.wait() in (0, 3)
    launch("compare", "a", "slower", code=1)
