"""The models that the checks use, and the way to put one on a device as an agent does."""

import copy
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bench
from bench.devices.protocol import Device
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device
from bench.models.source import Given
from bench.plan import user_code
from bench.plan.engine import engine_spec
from bench.plan.settings import Point
from bench.plan.sweep import make_plan
from bench.store.codec import JsonObject

WithExample = tuple[torch.nn.Module, np.ndarray]
MLP = make_plan({"config": "deep_cfr"}).points[0].model  # 365-512-512-512-22


def mlp() -> WithExample:
    return user_code.resolve(MLP)()


def convolutions() -> WithExample:
    """Unlike the untrained tower's, its answers depend strongly on the state."""
    layers = [torch.nn.Conv2d(2, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()]
    module = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(320, 8))
    return module.eval(), np.zeros((2, 6, 7), np.float32)


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def opened(model: WithExample, device: str, largest: int, **settings: Any) -> Device:
    """A copy of the model, ready for batches of up to `largest` states."""
    module, example = model
    point = Point(model=MLP, device=device, in_flight=largest, max_batch=largest, **settings)
    set_up = SetUp(Path(tempfile.mkdtemp(dir=".")).resolve(), lambda text: None)
    given = Given(lambda: copy.deepcopy(module), example)
    return open_device(engine_spec(point), time.perf_counter_ns, set_up, given).device


def measured(device: str, **settings: Any) -> JsonObject:
    """The result of a whole run, with real processes."""
    settings = {"model": MLP, "device": device, "run_dir": tempfile.mkdtemp(dir="."), **settings}
    return dict(bench.run(**settings)["benchmark_results"][0])
