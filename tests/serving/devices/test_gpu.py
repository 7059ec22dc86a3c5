"""The only tests that see a GPU. Each runs in a process from which the GPUs are not hidden."""

import subprocess
import sys
from dataclasses import replace

import gpu_check
import pytest
import torch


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


@pytest.mark.timeout(600)
@pytest.mark.parametrize("check", [check.__name__ for check in gpu_check.CHECKS])
def test_on_a_gpu(check, on_gpu):
    done = on_gpu(gpu_check.__file__, check)
    assert done.returncode == 0 and "ok " in done.stdout, done.stdout + done.stderr


def test_other_tests_see_no_gpu():
    assert not torch.cuda.is_available()


@pytest.mark.parametrize(
    "point", [gpu_check.MLP, gpu_check.CONVOLUTIONS], ids=["mlp", "convolutions"]
)
def test_the_gpu_check_passes_bf16_and_notices_two_swapped_rows(point):
    exact = gpu_check.answers(gpu_check.opened(replace(point, device="cpu")))
    rounded = gpu_check.opened(replace(point, device="cpu", precision="bf16", overlap=True))
    found = gpu_check.answers(rounded)
    assert gpu_check.worst_error(found, exact) < gpu_check.ALLOWED["bf16"]
    found[[7, 8]] = found[[8, 7]]
    assert gpu_check.worst_error(found, exact) > 2 * gpu_check.ALLOWED["bf16"]


@pytest.mark.soak
def test_the_gpu_check_of_a_server_passes_on_the_cpu():
    assert gpu_check.a_server_follows_its_updates("cpu", graphs=False).startswith("20 updates")
