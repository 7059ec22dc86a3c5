import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.metrics.summary import summarise
from bench.analysis.read.events import GPU_COUNTERS
from tests.analysis.synthetic import lockstep
from tests.launching import ROOT, need

READ = """
import json
from bench.devices.nvml import open_meter
print(json.dumps([open_meter(uuid)() for uuid in ("whole", "GPU-whole", "slice")]))
try:
    open_meter("absent")
except LookupError as error:
    print(error)
"""


def test_the_real_pynvml_finds_a_gpu_and_a_mig_slice(tmp_path):
    need(shutil.which("cc"), "a C compiler")
    source = Path(__file__).with_name("nvml_library.c")
    subprocess.run(["cc", "-w", "-shared", "-fPIC", source, "-o", "libnvidia-ml.so.1"], check=True)
    env = os.environ | {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(ROOT)}
    readings, error = subprocess.check_output([sys.executable, "-c", READ], env=env).splitlines()
    assert json.loads(readings) == [[61, 1000, 250_000]] * 2 + [[-1, 1000, -1]]
    assert b"no GPU counters" in error


@pytest.mark.parametrize(("rounds", "expected"), [(2000, 90), (800, None)])
def test_samples_that_still_describe_the_time_before_the_load_are_left_out(rounds, expected):
    events = lockstep(forward=950, rounds=rounds)  # a millisecond each
    at = np.arange(0, 2.1e9, 1e8) + 5e7
    lagging = 90 * np.minimum(at / 1e9, 1)
    counters = {title: (at, lagging) for title, _ in GPU_COUNTERS.values()}
    events.processes[0] = replace(events.processes[0], counters=counters)
    gpu = summarise(events).per_agent[0].gpu
    assert gpu.utilisation_percent == gpu.power_w == expected and gpu.memory_mib > 0
