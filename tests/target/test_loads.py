"""Each load against a target, with real processes."""

from pathlib import Path

import numpy as np
import pytest
from other_servers import MODEL, serving, url_of

from bench.errors import RunFailed
from bench.plan.target import KEY
from tests.launching import QUICK, codes, launch_run, torchrun, written
from tests.target.servers import Oip, Openpi, reply_of, timed

OWN = Path(__file__).with_name("users_code.py")
LOADS = {
    "closed": ["--in_flight", 3, "--states_per_request", 2],
    "open": ["--rate", 200],
    "emulated": ["--think", "parallel", "--think_ms", 5, "--in_flight", 4],
    "env": ["--env", "CartPole-v1"],
    "worker": ["--worker", f"{OWN}:worker", "--model", f"{OWN}:doubling"],
}


@pytest.mark.parametrize("load", LOADS.values(), ids=LOADS)
def test_every_load_outlives_failures_and_counts_them(load, measure):
    with Oip(fault=lambda number: reply_of(500, b"broke") if number % 4 == 0 else None) as server:
        words = "--observers", 1, "--episodes", 2, "--steps", 20, "--warmup_s", 0
        measured = measure("--target", server.url, *load, *words)
    (result,) = measured.results()
    assert result["requests"] + result["errors"] == 40
    assert 8 <= result["errors"] <= 12 and result["invalid"]
    assert result["target_details"]["first_error"] == "status 500: broke"
    assert result["states_per_s"] == result["requests_per_s"] * (
        2 if "--states_per_request" in load else 1
    )
    measured.write_files()


def test_a_server_that_dies_ends_its_point_as_invalid(measure):
    with Openpi(fault=lambda number: "close" if number > 1000 else None) as server:
        words = "--observers", 1, "--warmup_s", 0, "--duration_s", 600, "--timeout_s", 2
        (result,) = measure("--target", server.url, *words).results()
        assert result["invalid"] and "stopped answering" in result["warnings"][0]
        assert result["requests"] == 998  # two were asked before the load
        with pytest.raises(RunFailed, match="gave no answer: the"):
            measure("--target", server.url, "--run_dir", "second")


def test_a_request_that_hangs_from_the_warm_up_on_makes_its_point_invalid(measure):
    with Openpi(fault=lambda number: "hang" if number == 3 else None) as server:
        words = "--observers", 1, "--in_flight", 2, "--duration_s", 0.3, "--timeout_s", 3
        (result,) = measure("--target", server.url, *words).results()
    assert (result["errors"], result["invalid"]) == (1, True)


def test_a_sweep_goes_on_past_a_point_with_no_answer(measuring_command):
    with Oip(fault=lambda number: number > 2 and reply_of(503)) as failing, Oip() as healthy:
        words = (
            "--target",
            f"{failing.url},{healthy.url}",
            "--observers",
            1,
            *QUICK,
            "--run_dir",
            "run",
        )
        shown = measuring_command(*words, code=1)
    assert "Point 1 is invalid" in shown.out and "status 503" in " ".join(shown.out.split())
    assert [result["point"] for result in written("run")["benchmark_results"]] == [2]


def test_torchrun_sends_the_key_and_saves_it_nowhere():
    with Openpi(timed(0.002), key="hunter2") as server:
        flags = "--target", server.url, "--example", f"{OWN}:observation", *QUICK
        done = launch_run(*flags, launcher=torchrun(3), env={KEY: "hunter2"})
    (result,) = done.results()
    assert (result["requests"], result["errors"]) == (20, 0)
    assert 0.002 <= result["server_s"]["p50"] <= result["observer latency (seconds)"]["p50"]
    assert {"server_time", "sweep_the_load"} <= set(codes(result))
    files = [path for path in Path().rglob("*") if path.is_file()]
    assert not any(b"hunter2" in path.read_bytes() for path in files)
    assert all(
        b"hunter2" not in part.tobytes() for part in np.load("run/raw/point1-repeat1.npz").values()
    )


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("peer", "encoding"), [("triton", "binary"), ("kserve", "binary"), ("mlserver", "json")]
)
def test_real_servers_give_the_model_s_answers(peer, encoding, measure):
    with serving(peer) as port:
        words = "--model", MODEL, "--states_per_request", "1,3", "--observers", 2
        results = measure("--target", url_of(port), *words, "--duration_s", 1).results()
    for result in results:
        details = result["target_details"]
        assert (result["errors"], details["checked"], details["encoding"]) == (
            0,
            "answers",
            encoding,
        )
