"""From a point to a device: its precision, its warm-up, and the check of its answers."""

import sys
import time
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch

from bench.analysis.metrics.summary import summarise
from bench.analysis.read.events import DeviceInfo
from bench.analysis.result import FirstCalls
from bench.devices.cpu import CpuDevice
from bench.devices.protocol import Model, run_batch
from bench.engine import device_setup
from bench.engine.activity import SetUp
from bench.errors import BadInput, RunFailed, is_out_of_memory
from bench.plan import limits, user_code
from bench.plan.engine import engine_spec
from bench.plan.settings import Point
from bench.plan.sweep import make_plan
from tests.analysis.synthetic import lockstep
from tests.launching import USERS
from tests.serving_in_process import Served


def point_of(**flags):
    return make_plan({name: str(value) for name, value in flags.items()}).points[0]


def opened(model_args=None, **flags):
    spec = engine_spec(point_of(**flags), model_args=model_args)
    return device_setup.open_device(spec, time.perf_counter_ns, SetUp(Path("scratch")))


@pytest.fixture
def seen():
    sizes = sys.modules[user_code.resolve(f"{USERS}:noting_sizes").__module__].SIZES_SEEN
    sizes.clear()
    return sizes


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ({"observers": 4}, [4, 1, 2, 3]),
        ({"observers": 4, "states_per_request": 5, "max_batch": 17}, [15, 5, 10]),
        ({"observers": 2, "states_per_request": 2, "worker": "w.py:w"}, [1, 2, 3, 4]),
        ({"batch": False, "states_per_request": 7}, [7]),
        ({"rate": 9, "max_batch": 3}, [1, 2, 3]),
        ({"transport": "local", "in_flight": 3}, [3, 1, 2]),
    ],
)
def test_every_size_that_can_occur_is_warmed(flags, sizes, seen):
    found = opened(model=f"{USERS}:noting_sizes", check=False, eval_mode=False, **flags)
    assert seen[2:] == sizes and found.warmed_sizes == tuple(sorted(sizes))  # after the dry run


def test_warming_stops_at_its_cap_or_where_memory_ends(seen, monkeypatch):
    flags = {"model": f"{USERS}:noting_sizes", "rate": 9}
    assert opened({"most": 5}, **flags).warmed_sizes == (1, 2, 3, 4, 5)
    monkeypatch.setattr(limits, "WARMING_S", 0)
    assert opened(**flags).warmed_sizes == (1,)


def test_first_calls_in_the_window_are_counted():
    events = lockstep(rounds=10, forward=[100, 100, 900, 100, 700, *[100] * 5])
    events.batches.padded[:] = [4, 4, 5, 5, 6, 4, 4, 5, 6, 4]
    for warmed, expected in (((4,), FirstCalls(2, 0.0016, 4)), ((4, 5, 6), None), (None, None)):
        events.agents[0] = DeviceInfo("cpu", warmed_sizes=warmed)
        assert summarise(events).first_calls == expected


@pytest.mark.parametrize("makes_float32", [False, True])
def test_autocast_is_only_for_a_model_that_fails_without_it(makes_float32):
    args = {"makes_float32": makes_float32}
    device = opened(args, model=f"{USERS}:noting_autocast", precision="bf16").device
    with torch.inference_mode():
        run_batch(device, 1)
    assert device.signature.reply.decode(device.buffers[0].replies)[0][1] == makes_float32


def test_graphs_are_not_dropped_when_cuda_cannot_start():
    with pytest.raises(BadInput, match="--cuda_graphs True needs CUDA"):
        device_setup.select(engine_spec(point_of(cuda_graphs=True)))


def test_tf32_is_offered_and_recorded(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    try:
        for precision, uses in (("fp32", ("convolutions",)), ("tf32", ("convolutions", "matmuls"))):
            device_setup.select(engine_spec(point_of(device="cuda:0", precision=precision)))
            assert device_setup.uses_of_tf32() == uses
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), True),
        (torch.AcceleratorError("CUDA error: out of memory"), True),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling cublasCreate"), True),
        (RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"), True),
        (torch.AcceleratorError("CUDA error: an illegal memory access was encountered"), False),
    ],
)
def test_each_way_to_run_out_of_memory(error, expected):
    assert is_out_of_memory(error) == expected


@pytest.mark.parametrize(
    "spoil",
    [
        lambda logits, action: [logits.flip(0), action],
        lambda logits, action: [logits * 1.2, action],
        lambda logits, action: [logits * (len(logits) > 1), action],
        lambda logits, action: [logits, 2 - action],
    ],
    ids=["swapped rows", "scaled", "only batch 1", "other actions"],
)
def test_a_wrong_answer_ends_the_run(spoil, monkeypatch):
    def miscompile(eager, *args):
        return Model(lambda inputs: spoil(*eager.call(inputs)), eager.signature)

    monkeypatch.setattr(device_setup, "compiled", miscompile)
    with pytest.raises(RunFailed, match="with --compile aot, the model's answers differ"):
        opened({"seed": 0}, model=f"{USERS}:two_inputs", compile="aot")


def test_overlap_that_mixes_up_its_buffers_ends_the_run(monkeypatch):
    flags = {"model": f"{USERS}:two_inputs", "overlap": True}
    opened({"seed": 0}, **flags)
    submit = CpuDevice.submit
    monkeypatch.setattr(CpuDevice, "submit", lambda self, buffer, *args: submit(self, 0, *args))
    with pytest.raises(RunFailed, match="with --overlap True"):
        opened({"seed": 0}, **flags)


def test_a_model_that_samples_is_not_checked():
    for seed in range(20):  # with two actions, equal answers to two calls are likely
        opened(overlap=True, observers=1, out_features=2, seed=seed)
    assert opened(overlap=True).warmed_sizes == (1, 2, 3, 4)


@pytest.mark.parametrize(
    ("has_jax", "flags", "expected"),
    [
        (True, {}, {1, 2, 4, 8, 12}),
        (False, {"pad_batches": True}, {1, 2, 4, 8, 12}),
        (True, {"pad_batches": False}, set(range(1, 13))),
        (False, {}, set(range(1, 13))),
    ],
)
def test_a_model_that_compiles_for_each_size_sees_only_a_few(has_jax, flags, expected, monkeypatch):
    seen = []

    def model(states):
        seen.append(len(states))
        assert not np.isnan(states).any()
        return states * 2

    monkeypatch.delitem(sys.modules, "jax", raising=False)
    if has_jax:
        monkeypatch.setitem(sys.modules, "jax", ModuleType("jax"))
    served = Served.of(model, np.float32(0), states_per_request=12, worker="any:size", **flags)
    with pytest.raises(AssertionError):  # this state stays in the buffer, and must not be padding
        served.infer.many([np.nan] * 12)
    seen.clear()
    for count in range(1, 13):
        assert served.infer.many(range(count)) == list(range(0, 2 * count, 2))
        assert served.opened.device.padded(count) == seen[-1]
    assert set(seen) == set(served.opened.warmed_sizes) == expected


def test_agents_share_out_the_gpus_and_local_observers_stay_on_the_cpu(monkeypatch):
    for name, value in {"is_available": True, "device_count": 2, "set_device": None}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *args, value=value: value)
    chosen = [str(device_setup.select(engine_spec(Point(agents=3), k))) for k in range(3)]
    assert chosen == ["cuda:0", "cuda:1", "cuda:0"]
    assert device_setup.select(engine_spec(Point(transport="local"))).type == "cpu"
