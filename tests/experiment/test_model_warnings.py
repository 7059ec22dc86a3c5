"""A benchmark measures a model that a server would refuse, and says so."""

import json

import pytest

from tests.launching import QUICK, errors_in
from tests.serving_in_process import MODELS

CAUSE = "changes with the other states"
SHORT = ("--observers", 2, "--duration_s", 0.05, "--warmup_s", 0, "--repeats", 1)


@pytest.mark.parametrize(
    "words",
    [
        ("run", *SHORT),
        pytest.param(("advise", *SHORT), marks=pytest.mark.soak),
        ("tune", *SHORT, "--trials", 1),
        ("forward", "--batch_sizes", "1,2"),
    ],
    ids=lambda words: words[0],
)
def test_every_command_warns_and_so_does_its_saved_run(words, measuring_command):
    first = measuring_command(*words, "--model", f"{MODELS}:centred", "--run_dir", "saved")
    for printed in (first, measuring_command("report", "saved")):
        assert CAUSE in " ".join(printed.out.split())


def test_no_finding_proposes_batches_that_would_change_the_replies(measuring_command):
    device = "sim:rtx3090"  # on which a batch of four costs no more than one state
    flags = ("--max_batch", 1, "--observers", 4, "--transport", "shm", "--device", device)
    limits = {}
    for check in (True, False):
        words = (*flags, "--model", f"{MODELS}:centred", "--check", check, "--json")
        (result,) = json.loads(measuring_command(*words, "--duration_s", 0.3).out)[
            "benchmark_results"
        ]
        assert CAUSE not in " ".join(result["warnings"])
        limits[check] = [each["changes"].get("max_batch", 1) for each in result["findings"]]
    assert set(limits[True]) <= {1} and set(limits[False]) - {1}


def test_weights_that_do_not_fit_are_not_blamed_on_the_batch(measuring_command):
    printed = measuring_command("--model", f"{MODELS}:too_large", *QUICK, code=1)
    (error,) = errors_in(printed.err)
    assert "out of memory while loading the model" in error and "batch" not in error
