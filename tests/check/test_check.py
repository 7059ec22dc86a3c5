"""`actorbench check` on a CPU. Each check must also fail when its fault is there."""

import json
import time

import pytest
import torch

from bench import timeline
from bench.check import runner
from bench.check.child import outcome_of
from bench.check.runner import CHECKS
from bench.devices.cpu import ThreadedCpuDevice
from bench.devices.rows import RecordTensor
from bench.server.server import Server
from tests.launching import errors_in, site


def failure_of(name):
    outcome = outcome_of(name, "cpu")
    assert outcome.status == "failed"
    return outcome.text


def test_the_command_ends_with_a_block_to_paste(command):
    printed = command("check", "answers", "sampling,nvml").out
    block = printed.split("```")[1]
    assert "passed: answers, sampling\nskipped: nvml" in block and torch.__version__ in block
    assert printed.endswith(
        "2 check(s) passed on cpu, and none failed. That says nothing about a GPU.\n"
    )


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_every_check_passes_on_a_quiet_cpu(command):
    checks = json.loads(command("check", "--json").out)["checks"]
    assert [each["name"] for each in checks if each["status"] == "ok"] == [
        n for n in CHECKS if n != "nvml"
    ]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["stamp"], "no check 'stamp'"),
        (["--device", "cuda"], "finds no GPU"),
        (["--device", "sim:x"], "takes one of"),
    ],
)
def test_bad_input_runs_no_check(words, cause, command):
    printed = command("check", *words, code=2)
    assert cause in errors_in(printed.err)[0] and not printed.out


def test_a_check_that_crashes_fails_alone(command, monkeypatch):
    crash = "import os, sys\nif repr('answers') in sys.orig_argv[-1]: os.abort()"
    monkeypatch.setenv("PYTHONPATH", site(".", crash)["PYTHONPATH"])
    checks = json.loads(command("check", "answers", "nvml", "--json", code=1).out)["checks"]
    assert [each["status"] for each in checks] == ["failed", "skipped"]
    assert "Aborted" in checks[0]["text"]


def test_a_check_that_hangs_is_ended(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", site(".", "import time; time.sleep(600)")["PYTHONPATH"])
    monkeypatch.setattr(runner, "LIMIT_S", 0.2)
    assert "hung for 0.2 s" in runner.run_in_own_process("answers", "cpu").text


def test_two_swapped_rows_are_noticed(monkeypatch):
    def write_swapped(self, count, tensors, write=RecordTensor.write):
        order = [*range(count)] if count != 8 else [1, 0, *range(2, 8)]
        write(self, count, [tensor[order] for tensor in tensors])

    monkeypatch.setattr(RecordTensor, "write", write_swapped)
    assert "an answer is off by" in failure_of("answers")


@pytest.mark.parametrize("fault", ["frozen", "shared"])
def test_a_draw_that_is_frozen_or_shared_is_noticed(fault, monkeypatch):
    def sample(self, real=torch.distributions.Categorical.sample):
        if fault == "frozen":
            torch.manual_seed(0)
        drawn = real(self)
        return drawn if fault == "frozen" else drawn[:1].expand_as(drawn)

    monkeypatch.setattr(torch.distributions.Categorical, "sample", sample)
    assert ("row 0" if fault == "frozen" else "agreement") in failure_of("sampling")


@pytest.mark.parametrize("is_lost", [False, True])
def test_an_update_that_changes_no_weight_is_noticed(is_lost, monkeypatch):
    other, update = torch.nn.Linear(64, 8), Server.update
    monkeypatch.setattr(Server, "update", lambda self, net: update(self, other if is_lost else net))
    outcome = outcome_of("updates", "cpu")
    assert outcome.status == ("failed" if is_lost else "ok")
    assert ("not that version's answer" in outcome.text) == is_lost


def test_stamps_that_are_taken_when_we_look_are_noticed(monkeypatch):
    def wait(self, ticket, real=ThreadedCpuDevice.wait):
        start, end = real(self, ticket)
        return time.perf_counter_ns() - (end - start), time.perf_counter_ns()

    monkeypatch.setattr(ThreadedCpuDevice, "wait", wait)
    assert "stamps are off by" in failure_of("stamps")


def test_spans_that_are_lost_are_noticed(monkeypatch):
    monkeypatch.setattr(timeline, "span", lambda *args, **kwargs: torch.no_grad())
    assert "0 of 9 spans" in failure_of("recorder")
