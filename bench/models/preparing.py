"""Prepare a torch module: put it into eval mode without losing exploration, and onto its device."""

import copy
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from bench.devices.generators import Generators, reachable
from bench.models.source import Remark

_DROPOUT_CLASS = re.compile(r"drop(out|path|block|connect)|stochasticdepth", re.IGNORECASE)
_DROPOUT_FUNCTION = re.compile(r"dropout|attention|lstm|gru|rnn_")  # the last four take a rate
_LARGEST_COPIED = 100_000  # numbers in a parameter; a larger one is no running statistic

EXPLORATION_IS_OFF = Remark(
    "warning",
    "The model samples only in training mode. It came in that mode and was put into eval mode, so "
    "it no longer explores. To keep it sampling, set --eval_mode False and call eval() on any "
    "BatchNorm in it; if it should not sample, call its eval() yourself.",
)


def set_mode(module: torch.nn.Module, is_training: bool) -> None:
    try:
        module.train() if is_training else module.eval()
    except Exception:  # an exported module refuses, and an agent's `train` may mean learning
        for part in module.modules():
            part.training = is_training


def parts_that_may_explore(module: torch.nn.Module) -> set[str]:
    """The names of the user's layers in training mode. Torch's own use it only to regularise."""
    return {
        name
        for name, part in module.named_modules()
        if part.training
        and not (type(part).__module__.startswith("torch.nn.") or _is_dropout(part))
    }


def explores_only_in_training(
    module: torch.nn.Module, parts: set[str], call: Callable[[torch.nn.Module], object]
) -> bool:
    """Whether `module`, now in eval mode, would draw more numbers with those parts in training."""
    if not parts:
        return False
    classes = [_class_name(part) for name, part in module.named_modules() if name in parts]
    if any("noisy" in name.lower() for name in classes):
        return True  # Rainbow's layers draw their noise ahead of the call
    try:
        # A call in training mode may update statistics, so it is made on a copy.
        shared = {id(each): each for each in module.parameters() if each.numel() > _LARGEST_COPIED}
        module_copy = copy.deepcopy(module, shared)
    except Exception:
        return False
    generators, positions = Generators(module_copy), []
    for is_training in (False, True):
        set_mode(module_copy, is_training)
        for name, part in module_copy.named_modules():
            part.training &= name in parts
        generators.seed(0)
        with _IgnoringDropout():
            call(module_copy)
        positions.append(generators.positions())
    return positions[0] != positions[1]


class _IgnoringDropout(TorchFunctionMode):
    """Functions that apply dropout leave the generators as they were."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _DROPOUT_FUNCTION.search(getattr(func, "__name__", "")):
            return func(*args, **(kwargs or {}))
        with torch.random.fork_rng(range(len(torch.cuda.default_generators))):
            return func(*args, **(kwargs or {}))


def _is_dropout(part: torch.nn.Module) -> bool:
    if isinstance(part, torch.jit.ScriptModule):  # its functions cannot be intercepted
        is_stock = hasattr(torch.nn, _class_name(part))
        if is_stock or re.search(r"(torch|functional\S*)\.\w*dropout", getattr(part, "code", "")):
            return True
    return bool(_DROPOUT_CLASS.search(_class_name(part)))


def _class_name(part: torch.nn.Module) -> str:
    return str(getattr(part, "original_name", type(part).__name__))


def from_gpus_to(device: torch.device) -> Callable[[Any, str], Any]:
    """A `map_location` for torch.load. What the model kept on the CPU stays there."""
    return lambda storage, saved_on: storage if saved_on == "cpu" else storage.to(device=device)


def is_device_mismatch(error: object) -> bool:
    return isinstance(error, RuntimeError) and bool(re.search("device|cuda", str(error)))


def rename_devices(module: torch.nn.Module, device: torch.device) -> None:
    """Point attributes such as `self.device` at the device, since `Module.to` does not."""
    for part in module.modules():
        for name, value in vars(part).items():
            is_named_so = name.endswith("device") and isinstance(value, torch.device | str)
            if is_named_so or (isinstance(value, torch.device) and value.type == "cuda"):
                vars(part)[name] = type(value)(device)


def move_plain_tensors(module: torch.nn.Module, device: torch.device) -> None:
    """Move tensors in attributes and closures. A last resort, as one may belong on the CPU."""
    for tensor in reachable(module, (torch.Tensor,)):
        if tensor.device != device:
            tensor.data = tensor.data.to(device)
