"""These tests run on the mock runtime under a CUDA build of torch: see `make test-cuda`."""

import os

import pytest

del os.environ["CUDA_VISIBLE_DEVICES"]  # all other tests hide the GPUs
os.environ["CUDA_HOME"] = "/no/toolkit"


@pytest.fixture(autouse=True)
def on_the_mock():
    import torch

    assert torch.cuda.is_available() and torch.cuda.get_device_name() == "mock GPU"
    yield
    torch.cuda.set_device(0)
    torch.set_float32_matmul_precision("highest")
