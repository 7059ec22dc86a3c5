"""The real commands, with real processes."""

import json
from pathlib import Path

import pytest

from tests.launching import QUICK, ROOT, Launch, errors_in, torchrun

CODE = ROOT / "tests/cuda/users_code.py"
CHECKED = ("--model", f"{CODE}:doubling", "--worker", f"{CODE}:checking")
SHORT = ("--observers", 2, "--duration_s", 0.1, "--warmup_s", 0, "--repeats", 1)
pytestmark = pytest.mark.timeout(600)


def test_two_agents_answer_rightly_in_every_way(measure):
    ways = ("--cuda_graphs", "False,True", "--overlap", "False,True")
    ways += ("--precision", "fp32,tf32,fp16,bf16", "--transport", "shm")
    results = measure(*CHECKED, *ways, "--agents", 2, "--observers", 4, *QUICK).results()
    assert len(results) == 16
    for result in results:
        assert [each["device"] for each in result["per_agent"]] == ["cuda:0", "cuda:1"]
        assert all(each["gpu"] for each in result["per_agent"])
        assert result["clock"]["out_of_order"] == 0 and not result["warnings"]


def test_the_default_model_samples_in_a_graph_over_rpc(measure):
    (result,) = measure("--observers", 3, "--cuda_graphs", True, *QUICK).results()
    assert result["resolved"]["device"] == "cuda:0" and result["requests"] >= 60


@pytest.mark.parametrize(
    ("words", "device"),
    [
        ("--cuda_graphs True --overlap True --precision fp16", "cuda:0"),
        ("--train_device cuda:1", "cuda:1"),
        ("--transport local", "cuda:0"),
    ],
)
def test_a_learner_trains_on_a_gpu_and_its_weights_arrive(words, device, measure):
    turns = ("--transport", "shm", "--train_batch", 16, "--train_queue", 0)
    learner = measure(*SHORT, *turns, *words.split()).results()[0]["learner"]
    assert learner["device"] == device and learner["lag"]["max"] == 0


def test_graphs_are_proposed_for_a_model_that_is_slow_to_launch(measure):
    (result,) = measure("--model", f"{CODE}:slow_to_launch", "--transport", "shm", *QUICK).results()
    assert result["findings"][0]["changes"]["cuda_graphs"] is True
    (launching,) = [each for each in result["findings"] if each["code"] == "launch_bound"]
    assert "its kernels need only 100 us" in launching["text"]


@pytest.mark.parametrize("model", ["slow_and_waiting", "slow_and_exploring"])
def test_graphs_are_only_mentioned_for_a_model_that_they_may_refuse(model, measure):
    words = ("--model", f"{CODE}:{model}", "--transport", "shm")
    first = measure(*words, *QUICK).results()[0]["findings"][0]
    assert "cuda_graphs" not in first["changes"]
    assert "only a run shows whether --cuda_graphs True works" in first["text"]


def test_robots_that_starve_on_launches_are_told_of_graphs(measure):
    fleet = ("--control_hz", 100, "--chunk", 2, "--observers", 1, "--in_flight", 8)
    words = ("--model", f"{CODE}:slow_to_launch", "--transport", "shm")
    first = measure(*words, *fleet, "--max_wait_ms", 0).results()[0]["findings"][0]
    assert (first["code"], first["changes"]) == ("starved", {"cuda_graphs": True})


def test_forward_says_where_launching_is_the_cost(measuring_command):
    words = ("--model", f"{CODE}:slow_to_launch", "--batch_sizes", "1,2")
    printed = " ".join(measuring_command("forward", *words).out.split())
    assert "Up to batch 2, the host takes as long to launch a call" in printed


def test_forward_times_graphs(measuring_command):
    words = ("--model", f"{CODE}:doubling", "--cuda_graphs", True, "--batch_sizes", "1,2")
    found = json.loads(measuring_command("forward", *words, "--json").out)["forward"]
    assert [row["batch_size"] for row in found["rows"]] == [1, 2]


@pytest.mark.parametrize("graphs", [False, True])
def test_a_worker_runs_the_model_itself_from_any_thread(graphs, measure):
    own = ("--model", f"{CODE}:doubling", "--worker", f"{CODE}:checking_in_its_own_way")
    flags = ("--transport", "local", "--device", "cuda:1", "--overlap", "False,True")
    assert len(measure(*own, *flags, "--cuda_graphs", graphs, *SHORT).results()) == 2


@pytest.mark.parametrize("name", ["run", "forward"])
def test_a_failed_capture_ends_its_process_with_the_cause(name, measuring_command):
    words = (name, "--model", f"{CODE}:waiting", "--cuda_graphs", True)
    (error,) = errors_in(measuring_command(*words, code=2).err)
    assert "cannot be captured" in error and "when stream is capturing" in error


@pytest.mark.parametrize("name", ["advise", "tune"])
@pytest.mark.parametrize("model", ["epsilon_greedy", "waiting"])
def test_graphs_are_never_recommended_for_a_model_that_they_break(name, model, measuring_command):
    trials = ("--trials", 6) if name == "tune" else ()
    printed = measuring_command(name, "--model", f"{CODE}:{model}", *SHORT, *trials, "--json")
    report = json.loads(printed.out)
    assert "leaving out" in printed.err and "CUDA graph" in printed.err
    assert not any((report | each)["cuda_graphs"] for each in report["benchmark_results"])


def test_a_script_under_torchrun_may_have_used_cuda():
    Path("script.py").write_text(
        "import torch, bench\n"
        "assert torch.cuda.is_available()\n"
        "bench.run(device='cuda', transport='shm', duration_s=0.1, warmup_s=0, run_dir='run')\n"
    )
    launcher = torchrun(3)[:-1]
    (result,) = Launch("script.py", launcher=launcher).finish(seconds=400).results()
    assert result["resolved"]["device"] == "cuda:0"


def test_aot_without_the_toolkit_is_refused_at_once_and_left_out_of_a_search(measuring_command):
    model = ("--model", f"{CODE}:doubling")
    for name in ("run", "forward", "advise", "tune"):
        (line,) = measuring_command(name, *model, "--compile", "aot", code=2).err.splitlines()
        assert "needs the CUDA toolkit" in line
    words = (*model, "--compile", "aot,none", *SHORT, "--trials", 2, "--json")
    printed = measuring_command("tune", *words)
    assert "needs the CUDA toolkit" in printed.err and json.loads(printed.out)["compile"] == "none"
