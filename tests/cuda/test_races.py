"""Torch's race detector watches overlap and updates. It sees eager calls, and no graph's replay."""

import sys

import pytest

from tests.launching import Launch

PROGRAM = """
import sys
import numpy as np, torch
import torch.cuda._sanitizer as sanitizer
from bench.devices import cuda
from tests.cuda.users_code import STATE, Doubling
from tests.serving_in_process import Served
from bench.engine.staging import stage
from bench.engine.weights import weights_of

# The detector does not count a successful query as a wait, so always synchronise.
cuda.CudaDevice.ready = lambda *_: False
sanitizer.enable_cuda_sanitizer()
skipped, wait_event = sys.argv[1], torch.cuda.Stream.wait_event
served = Served.of(Doubling(), STATE, device="cuda:0", overlap=True, check=False, in_flight=2)
device, file = served.opened.device, open("staged", "w+b")
weights = weights_of(served.opened.model)
torch.cuda.Stream.wait_event = lambda stream, event: (
    stream == getattr(device, skipped, None) or wait_event(stream, event)
)
with torch.inference_mode():
    for factor in range(1, 4):
        stage({"weight": factor * torch.eye(4)}, weights.facts.entries, file.fileno())
        weights.prepare(file.fileno(), ()).load()
        for pair in device.buffers:
            pair.states[:16] = (STATE + 1).tobytes()
        for pair, ticket in zip(device.buffers, [device.submit(n, 1) for n in (0, 1)]):
            device.wait(ticket)
            assert np.frombuffer(pair.replies, np.float32)[0] == factor
"""


def test_overlap_and_updates_have_no_race():
    Launch("-c", PROGRAM, "nothing", launcher=[sys.executable]).finish()


@pytest.mark.parametrize("stream", ["_compute", "_download"])
def test_a_wait_that_is_taken_out_is_caught(stream):
    run = Launch("-c", PROGRAM, stream, launcher=[sys.executable]).finish(1)
    assert "CSAN detected a possible data race" in run.err
