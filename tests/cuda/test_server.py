"""`bench.Server`, with its owner on a GPU too."""

import pytest
import torch

import bench
from tests.cuda.users_code import STATE, Doubling

ONES = STATE + 1


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_updates_from_one_gpu_reach_graphs_on_the_other(precision):
    net = Doubling().cuda(0)
    settings = {"cuda_graphs": True, "overlap": True, "precision": precision, "record": "tl"}
    with bench.Server(net, example=STATE, device="cuda:1", **settings) as server:
        infer = server.client()
        for factor in range(1, 6):
            net.weight.data = factor * torch.eye(4, device="cuda:0")
            assert server.update(net) == factor
            assert infer(ONES).tolist() == [factor] * 4
    assert bench.load("tl")["benchmark_results"][0]["requests"] == 5
