import gpu_check
import pytest
import torch


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("check", gpu_check.CHECKS)
def test_on_a_gpu(check):
    assert check()
