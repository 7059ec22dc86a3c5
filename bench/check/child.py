"""The process of one check, which writes its outcome to a file, and the models that checks use."""

import copy
import importlib
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch

import bench
from bench.check.runner import CHECKS, Failed, Outcome, Skipped, require
from bench.devices.protocol import Device
from bench.engine.activity import SetUp
from bench.engine.device_setup import open_device
from bench.errors import BenchError, in_one_line
from bench.host import process
from bench.models.source import Given
from bench.plan import user_code
from bench.plan.engine import engine_spec
from bench.plan.settings import Point
from bench.plan.sweep import make_plan
from bench.store.codec import JsonObject

WithExample = tuple[torch.nn.Module, np.ndarray]
MLP = make_plan({"config": "deep_cfr"}).points[0].model  # 365-512-512-512-22


def main(name: str, device: str, result: str) -> None:
    process.end_with_parent(signal.SIGKILL)
    Path(result).write_bytes(msgspec.json.encode(outcome_of(name, device)))


def outcome_of(name: str, device: str) -> Outcome:
    """For the name "device", the text is that device's own name, and then a description."""
    try:
        if name == "device":
            return Outcome(name=name, status="ok", text=_describe(device))
        if device.startswith("cuda"):
            torch.cuda.set_device(device)
        torch.manual_seed(0)
        check = getattr(importlib.import_module(f"bench.check.{CHECKS[name]}"), name)
        return Outcome(name=name, status="ok", text=check(device))
    except Skipped as reason:
        return Outcome(name=name, status="skipped", text=str(reason))
    except (Failed, BenchError) as error:
        return Outcome(name=name, status="failed", text=" ".join(str(error).split()))
    except Exception as error:
        return Outcome(name=name, status="failed", text=in_one_line(error))


def _describe(device: str) -> str:
    gpus = torch.cuda.device_count() if device != "cpu" and torch.cuda.is_available() else 0
    if device == "cpu" or (device == "auto" and not gpus):
        return f"cpu with torch {torch.__version__}"
    index = int(device.partition(":")[2] or 0)
    require(index < gpus, f"torch {torch.__version__} finds {gpus or 'no'} GPU(s)")
    return f"cuda:{index} ({torch.cuda.get_device_name(index)}) with torch {torch.__version__}"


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
