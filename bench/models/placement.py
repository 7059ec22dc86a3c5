"""Bring all of a model to its device. `Module.to` moves only its parameters and buffers."""

import re
from collections.abc import Callable
from typing import Any

import torch

from bench.devices.reachable import reachable


def from_gpus_to(device: torch.device) -> Callable[[Any, str], Any]:
    """A `map_location` for torch.load. What the model kept on the CPU stays there."""
    return lambda storage, saved_on: storage if saved_on == "cpu" else storage.to(device=device)


def is_device_mismatch(error: object) -> bool:
    return isinstance(error, RuntimeError) and bool(re.search("device|cuda", str(error)))


def rename_devices(module: torch.nn.Module, device: torch.device) -> None:
    """Point attributes such as `self.device` at the device."""
    for part in module.modules():
        for name, value in vars(part).items():
            is_named_so = name.endswith("device") and isinstance(value, torch.device | str)
            if is_named_so or (isinstance(value, torch.device) and value.type == "cuda"):
                vars(part)[name] = type(value)(device)


def move_plain_tensors(module: torch.nn.Module, device: torch.device) -> None:
    """Those in plain attributes and closures. A model may keep one on the CPU on purpose."""
    for tensor in reachable(module, (torch.Tensor,)):
        if tensor.device != device:
            tensor.data = tensor.data.to(device)
