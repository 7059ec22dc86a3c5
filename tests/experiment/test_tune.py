"""`tune` with real processes, on simulated devices whose best setting is known."""

import json
import signal
from pathlib import Path
from statistics import geometric_mean

import pytest

import bench
from tests.launching import Launch, launch_run, sim, torchrun, until, written

TINY = ["--model", "noop", "--state_size", 4, "--duration_s", 0.25, "--warmup_s", 0.05]


def test_it_finds_a_step_and_leaves_a_config_that_works_elsewhere(measuring_command, monkeypatch):
    Path("gpu.yaml").write_text("name: step\nforward_us: {1: 5000, 8: 5000, 9: 20000, 64: 20000}")
    load = ["--device", "sim:gpu.yaml", "--observers", 2, "--in_flight", 5, "--overlap", False]
    load += ["--max_wait_ms", 50]  # so that only the batch's limit can avoid the step
    shown = measuring_command("tune", *TINY, *load, "--trials", 4, "--repeats", 2, "--run_dir", "t")
    report = written("t")
    tuned, results = report["tune"], report["benchmark_results"]
    assert tuned["met"] and report["complete"] and tuned["trials"] <= 4
    assert tuned["best"]["max_batch"] in (7, 8) and not tuned["best"]["overlap"]
    assert [result["transport"] for result in results[:2]] == ["rpc", "shm"]
    fresh = results[report["best_point"] - 1]
    assert fresh["point"] > tuned["trials"] and fresh["states_per_s"] == tuned["states_per_s"]
    start = results[tuned["finals"][0]["point"] - 1]
    assert [each["stages_s"]["forward"]["p50"] for each in (start, fresh)] == [0.02, 0.005]
    old, new = (each["per_repeat"]["states_per_s"]["values"] for each in (start, fresh))
    assert tuned["gain"] == pytest.approx(geometric_mean(new) / geometric_mean(old))
    assert "trial 2 of at most 4" in shown.err and tuned["best_flags"] in shown.out
    assert 'with bench.Server(config="t/best.yaml") as server:' in shown.out
    assert len(shown.out.splitlines()) < 50
    assert "Rate against p95" in Path("t/report.html").read_text()

    saved = Path("t/best.yaml").read_text()
    Path("t/best.yaml").unlink()
    assert measuring_command("report", "t").out == shown.out
    assert Path("t/best.yaml").read_text() == saved

    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    again = json.loads(measuring_command("--config", "../t/best.yaml", "--json").out)
    assert again["benchmark_results"][0]["resolved"]["max_batch"] == tuned["best"]["max_batch"]
    with pytest.warns(UserWarning, match="only the benchmark can use"):
        server = bench.Server(config="../t/best.yaml")
    with server:
        assert server.client()([0] * 4) is not None


def test_a_budget_that_nothing_keeps_exits_3_with_the_cause(measuring_command, tmp_path):
    flags = [*TINY, "--device", sim(tmp_path, 5), "--observers", 1, "--transport", "shm"]
    out = measuring_command(
        "tune", *flags, "--p99_ms", 2, "--repeats", 2, "--trials", 1, code=3
    ).out
    said = " ".join(out.split())
    assert "No setting that was tried keeps the budget of p99 2.00 ms" in said
    assert "The model alone takes 5.00 ms" in said and "Nearest setting: " in said


def test_a_setting_that_the_model_cannot_run_with_is_left_out(measuring_command):
    Path("net.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, x):\n"
        "        if len(x) > 4:\n"
        "            raise torch.OutOfMemoryError('too many')\n"
        "        return x\n"
    )
    flags = [*TINY, "--model", "net.py:Net", "--transport", "shm", "--observers", 1]
    fixed = ["--max_batch", 64, "--max_wait_ms", 10, "--overlap", False, "--repeats", 1]
    shown = measuring_command("tune", *flags, *fixed, "--in_flight", "1,64", "--json")
    assert "leaving out in_flight=64: agent ran out of memory" in shown.err
    assert json.loads(shown.out)["tune"]["best"]["in_flight"] == 1


def test_an_interrupted_search_keeps_its_trials_and_can_go_on(measuring_command, tmp_path):
    flags = [*TINY, "--device", sim(tmp_path, 1), "--observers", 2, "--repeats", 1]
    with Launch("tune", *flags, "--trials", 2, "--run_dir", "run") as launch:
        until(lambda: "trial 2" in launch.err)
        launch.process.send_signal(signal.SIGINT)
        launch.finish(130)
    first = launch.report()
    assert not (first["complete"] or first["tune"]["met"]) and "did not finish" in launch.out
    report = json.loads(measuring_command("run", "--resume", "run", "--json").out)
    assert report["complete"] and report["tune"]["met"] and report["tune"]["trials"] == 2
    assert not Path("benchmark_report.json").exists()
    rates = [each["benchmark_results"][0]["per_repeat"]["states_per_s"] for each in (first, report)]
    assert rates[0]["values"][0] == rates[1]["values"][0]


@pytest.mark.soak
def test_it_works_under_torchrun(tmp_path):
    flags = [*TINY, "--device", sim(tmp_path, 1), "--trials", 3, "--repeats", 2, "--p95_ms", 500]
    tuned = launch_run("tune", *flags, launcher=torchrun(4)).report()["tune"]
    assert tuned["met"] and tuned["best"]["observers"] == 2
