import time
from pathlib import Path

import numpy as np
import pytest
import torch

from bench.devices.protocol import run_batch
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device
from bench.errors import BadInput, RunFailed
from bench.models.networks import Mlp
from bench.plan.engine import engine_spec
from bench.plan.settings import DTYPES, Point
from bench.wire.layout import Layout
from tests.launching import USERS


def opened(model_args=None, **settings):
    spec = engine_spec(Point(**settings, device="cpu"), model_args=model_args)
    return open_device(spec, time.perf_counter_ns, SetUp(Path("scratch"))).device


def answers(device, count):
    with torch.inference_mode():
        run_batch(device, count)
    return device.signature.reply.decode(device.buffers[0].replies)[:count]


def test_the_default_model_has_the_stated_layers():
    layers = [tuple(p.shape) for p in Mlp((10, 20, 10), 7, 2, 3).parameters() if p.dim() == 2]
    assert layers == [(7, 2000), (7, 7), (3, 7)]


def test_each_row_is_sampled_from_its_own_logits():
    torch.manual_seed(0)
    model = Mlp((3,), 3, 0, 3)
    model[0].weight.data, model[0].bias.data = torch.eye(3), torch.zeros(3)
    chances = torch.tensor([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8]])
    actions = model(chances.log().repeat(5000, 1)).view(5000, 2)
    seen = torch.nn.functional.one_hot(actions).float().mean(0)
    assert torch.allclose(seen, chances, atol=0.03)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
def test_the_tower_takes_every_dtype_and_precision(dtype, precision):
    device = opened(model="tower", state_size="2-3-3", state_dtype=dtype, precision=precision)
    policy, value = answers(device, 3)[2]
    assert policy.dtype == np.float32 and policy.sum() == pytest.approx(1, abs=0.02)
    assert -1 <= value <= 1


def test_a_model_is_put_in_eval_mode():
    assert answers(opened(model=f"{USERS}:dropout"), 1)[0].all()


def test_a_model_may_reshape_its_input_in_place():
    device = opened(model=f"{USERS}:reshaping_in_place", state_size="4")
    assert answers(device, 2)[1] == answers(device, 2)[1]


def test_a_file_imports_its_neighbours_and_a_module_is_found_in_the_working_directory():
    Path("pkg").mkdir()
    Path("pkg/neighbour_size.py").write_text("SIZE = 6")
    source = (
        "import torch, neighbour_size\ndef net(n): return torch.nn.Linear(n, neighbour_size.SIZE)"
    )
    Path("pkg/own_net.py").write_text(source)
    for name in ("pkg/own_net.py:net", "pkg.own_net:net"):
        assert answers(opened({"n": 4}, model=name, state_size="4"), 1)[0].shape == (6,)


@pytest.mark.parametrize(
    ("model", "args", "cause"),
    [
        (f"{USERS}:absent", None, "no function or class called absent"),
        (f"{USERS}:echo", {"sise": 1}, "sise"),
        ("absent.module:net", None, "has no module absent.module"),
        ("os:getcwd", None, "must return a torch.nn.Module"),
    ],
)
def test_a_bad_model_is_named(model, args, cause):
    with pytest.raises(BadInput, match=cause):
        opened(args, model=model)


def test_an_answer_is_never_broadcast():
    with pytest.raises(RunFailed, match="squeeze"):
        opened(model=f"{USERS}:squeezing")


def test_a_state_is_never_truncated():
    layout = Layout.of(np.zeros(2, np.uint8))
    assert layout.encode([[1, 255]]) == b"\1\xff"
    for state in ([0.5, 1], [256, 0], ["a", "b"]):
        with pytest.raises(BadInput, match="cannot hold"):
            layout.encode([state])
