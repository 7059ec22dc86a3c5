"""The only tests that see a GPU. Each runs in a process from which the GPUs are not hidden."""

import subprocess
import sys

import pytest
import torch

from bench.check.runner import CHECKS


@pytest.fixture(scope="module")
def on_gpu(machine_environment):
    def run(*words):
        return subprocess.run(
            [sys.executable, *words], env=machine_environment, capture_output=True, text=True
        )

    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if not torch.backends.cuda.is_built() or run("-c", probe).returncode:
        pytest.skip("needs a GPU")
    return run


@pytest.mark.timeout(700)
@pytest.mark.parametrize("name", CHECKS)
def test_on_a_gpu(name, on_gpu):
    done = on_gpu("-m", "bench", "check", "--device", "cuda", name)
    assert done.returncode == 0 and name in done.stdout, done.stdout + done.stderr


def test_other_tests_see_no_gpu():
    assert not torch.cuda.is_available()
