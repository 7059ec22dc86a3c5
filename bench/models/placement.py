"""Bring all of a model to its device. `Module.to` moves only its parameters and buffers."""

import re
from collections.abc import Callable
from typing import Any

import torch

from bench.devices.reachable import reachable


def from_gpus_to(device: torch.device) -> Callable[[Any, str], Any]:
    """A `map_location` for torch.load. What the model kept on the CPU stays there."""
    return lambda storage, saved_on: storage if saved_on == "cpu" else storage.to(device=device)


def is_device_mismatch(error: Exception) -> bool:
    return isinstance(error, RuntimeError) and bool(re.search("device|cuda", str(error)))


def move_the_rest(module: torch.nn.Module, device: torch.device) -> None:
    """Move a module's `device` attributes, and the tensors in its plain attributes and closures.

    A model may keep a tensor on the CPU on purpose, so this is only for one that fails without.
    """
    for part in module.modules():
        for name, value in vars(part).items():
            if name.endswith("device") and isinstance(value, torch.device | str):
                vars(part)[name] = type(value)(device)
    for tensor in reachable(module, (torch.Tensor,)):
        if tensor.device != device:
            tensor.data = tensor.data.to(device)
