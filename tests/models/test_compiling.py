"""`--compile`, with the real compilers. Each compiled group checks its own answers at start-up."""

import random
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.errors import BadInput
from bench.models.compiling import has_cuda_toolkit
from tests.launching import QUICK, USERS, errors_in, need, written
from tests.serving_in_process import Served

SMALL = ("--observers", 2, *QUICK, "--run_dir", "run")


@pytest.fixture(autouse=True)
def compiler():
    need(shutil.which("g++"), "a C++ compiler")


@pytest.mark.timeout(400)
@pytest.mark.parametrize("how", ["aot", pytest.param("inductor", marks=pytest.mark.soak)])
def test_a_sweep_compiles_once_and_that_is_neither_a_hang_nor_latency(how, measuring_command):
    """Each process has other weights, so each must load its own into the compiled code."""
    before = set(Path(tempfile.gettempdir()).glob("*/model"))
    done = measuring_command(
        *("--model", f"{USERS}:two_inputs", "--compile", how, "--timeout_s", 2, *SMALL),
        *("--transport", "shm", "--overlap", "False,True", "--max_wait_ms", 0),
    )
    assert [line.split()[0] for line in done.err.splitlines()] == ["point", "compiling", "point"]
    for result in written("run")["benchmark_results"]:
        assert result["observer latency (seconds)"]["max"] < 2 and result["window_s"] < 2
    assert set(Path(tempfile.gettempdir()).glob("*/model")) <= before


def test_a_model_that_cannot_be_compiled_is_told_why(measuring_command):
    done = measuring_command("--model", f"{USERS}:branching", "--compile", "aot", *SMALL, code=2)
    (error,) = errors_in(done.err)
    assert "data-dependent" in error and "if states.sum() > 0" in error
    assert "Try --compile inductor" in error and len(done.err.splitlines()) == 3


def test_a_draw_that_exporting_would_freeze_is_refused_before_compiling():
    class Exploring(torch.nn.Module):
        def forward(self, state):
            return state * random.random()

    with pytest.raises(BadInput, match="--compile aot would repeat one draw"):
        Served.of(Exploring(), np.zeros(2, np.float32), compile="aot")


def test_cuda_s_runtime_alone_is_no_toolkit(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.utils.cpp_extension.CUDA_HOME", str(tmp_path))
    assert not has_cuda_toolkit()
    (tmp_path / "targets/x86_64-linux/include").mkdir(parents=True)
    (tmp_path / "targets/x86_64-linux/include/cuda_runtime.h").touch()
    assert has_cuda_toolkit()
