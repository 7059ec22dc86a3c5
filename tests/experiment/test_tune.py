"""`tune` from end to end, on simulated devices whose best setting is known."""

import json
import signal
from pathlib import Path

import pytest
import yaml

import bench
from bench.store.curve import Curve
from tests.launching import Launch, launch_run, sim, torchrun, until, written

TINY = ["--model", "noop", "--state_size", 4, "--duration_s", 0.25, "--warmup_s", 0.05]


def test_it_finds_a_step_and_leaves_a_config_that_works_elsewhere(
    measuring_command, virtual, monkeypatch
):
    """The start runs 10 states in 20 ms, and 1 ms of transit. The best runs 8 in 5 ms."""
    Path("gpu.yaml").write_text("name: step\nforward_us: {1: 5000, 8: 5000, 9: 20000, 64: 20000}")
    load = ["--device", "sim:gpu.yaml", "--observers", 2, "--in_flight", 5, "--overlap", False]
    load += ["--max_wait_ms", 50]  # so that only the batch's limit can avoid the step
    load += ["--duration_s", 5]
    shown = measuring_command("tune", *TINY, *load, "--trials", 4, "--repeats", 2, "--run_dir", "t")
    report = written("t")
    tuned, results = report["tune"], report["benchmark_results"]
    assert tuned["met"] and report["complete"] and tuned["trials"] <= 4
    assert tuned["best"]["max_batch"] == 8 and not tuned["best"]["overlap"]
    assert [result["transport"] for result in results[:2]] == ["rpc", "shm"]
    fresh = results[report["best_point"] - 1]
    assert fresh["point"] > tuned["trials"] and fresh["states_per_s"] == tuned["states_per_s"]
    start = results[tuned["finals"][0]["point"] - 1]
    assert [each["stages_s"]["forward"]["p50"] for each in (start, fresh)] == [0.02, 0.005]
    rates = [each["states_per_s"] for each in (start, fresh)]
    assert rates == pytest.approx([10 / 0.021, 8 / 0.005], rel=0.005)
    assert tuned["gain"] == pytest.approx(3.36, rel=0.005)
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


def test_the_best_is_set_against_what_the_user_could_have(measuring_command, virtual):
    """A batch takes 1 ms for each state, so four workers are four times as fast on their own."""
    virtual.cpu = Curve("linear", [1, 64], [1000, 64000])
    Path("net.py").write_text("")
    words = ["--model", "net.py:make", "--observers", 4, "--think_ms", 1, "--duration_s", 1]
    out = measuring_command("tune", *words, "--repeats", 2, "--run_dir", "t").out
    report, out = written("t"), " ".join(out.split())
    tuned, results = report["tune"], report["benchmark_results"]
    trials = [(each["transport"], each["max_wait_ms"]) for each in results[: tuned["trials"]]]
    assert {("shm", "auto"), ("shm", 0)} <= set(trials)
    rivals = {row["rival"]: row["states_per_s"] for row in tuned["rivals"]}
    assert rivals["no server"] == pytest.approx(2000, rel=0.005) and tuned["states_per_s"] < 1005
    assert tuned["gain_over_default"] == pytest.approx(
        tuned["states_per_s"] / rivals["default server"]
    )
    assert "It is faster to have no server" in out and "default bench.Server" in out
    saved = yaml.safe_load(Path("t/best.yaml").read_text())
    assert not saved.keys() & {"nlayers", "width", "out_features", "arrivals", "train_queue"}


def test_a_lucky_trial_s_rate_is_not_reported(measuring_command, virtual):
    """The first run with 2 games is twice as fast as any later one."""
    runs = []

    def slowdown(point, repeat, batch):
        runs.extend([point.in_flight] * (batch == 1))
        return 0.5 if point.in_flight == 2 and runs.count(2) == 1 else 1

    virtual.slowdown = slowdown
    flags = [*TINY, "--duration_s", 5, "--device", sim(".", 10), "--observers", 1, "--json"]
    flags += ["--transport", "shm", "--max_batch", 2, "--max_wait_ms", 1, "--overlap", False]
    report = json.loads(measuring_command("tune", *flags, "--in_flight", "1,2").out)
    lucky = report["benchmark_results"][1]["per_repeat"]["states_per_s"]["values"][0]
    figures = lucky, report["tune"]["states_per_s"], report["tune"]["gain"]
    assert figures == pytest.approx((400, 200, 2), rel=0.005)


def test_a_budget_that_nothing_keeps_exits_3_with_the_cause(measuring_command, virtual, tmp_path):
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


def test_an_interrupted_search_keeps_its_trials_and_can_go_on(measuring_command, virtual, tmp_path):
    """The launch has real processes, and the rest of the search runs on the virtual clock."""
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
