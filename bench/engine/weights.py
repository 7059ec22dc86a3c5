"""The agent's half of an update: load the staged weights into the model, or put the old back."""

import copy
import logging
import mmap
import os
import pickle
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from bench.engine.staging import Entry, WeightFacts
from bench.host.shared_file import contents_of
from bench.models.files.sb3_policy import Predictor, layers_of
from bench.models.load import LoadedModel

_ALIGNMENT = 64
_NOT_SAVED = type | ModuleType | FunctionType | MethodType | logging.Logger


class Swap(NamedTuple):
    """Made ready beside the loop, so that serving pauses only for these."""

    load: Callable[[], object]
    undo: Callable[[], object]
    keep: Callable[[], object] = lambda: None
    is_other: bool = False  # whether these are known to differ from the last update's


def weights_of(model: LoadedModel) -> "ModuleWeights | OwnWeights":
    return OwnWeights(model) if model.weighted is None else ModuleWeights(model, model.weighted)


class ModuleWeights:
    """Updates the weights in place, since CUDA graphs and compiled code hold their addresses."""

    def __init__(self, model: LoadedModel, module: torch.nn.Module) -> None:
        predictor = model.module if isinstance(model.module, Predictor) else None
        self._module, self._extras = module, predictor.extras() if predictor else {}
        entries, extras, size = {}, {}, 0
        by_memory: dict[object, Entry] = {}
        for name, tensor in module.state_dict().items():
            if not _is_plain(tensor):
                self.facts = WeightFacts(f"its state_dict's {name!r} is no plain tensor")
                return
            is_reduced = tensor.is_floating_point() and tensor.itemsize < 4
            dtype = np.dtype("float32" if is_reduced else str(tensor.dtype).removeprefix("torch."))
            memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if memory not in by_memory:
                is_half, has_nan = tensor.dtype == torch.float16, bool(tensor.isnan().any())
                by_memory[memory] = Entry(tuple(tensor.shape), dtype.name, size, is_half, has_nan)
                size += (tensor.numel() * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
            entries[name] = by_memory[memory]
        for name, tensor in self._extras.items():
            extras[name] = Entry(tuple(tensor.shape), "float64", size)
            size += 8 * tensor.numel()
        layers, self._size = layers_of(predictor.policy) if predictor else {}, size + 1
        self.facts = WeightFacts(entries=entries, extras=extras, layers=layers)

    def prepare(self, fd: int, extras: Iterable[str]) -> Swap:
        """For the weights in that file, and its extras of those names."""
        new, new_extras = self._staged_in(fd, extras)
        old = copy.copy(new)
        old.update((n, t.to("cpu", copy=True)) for n, t in self._module.state_dict().items())
        old_extras = {name: self._extras[name].to("cpu", copy=True) for name in new_extras}
        return Swap(partial(self._load, new, new_extras), partial(self._load, old, old_extras))

    def load(self, fd: int) -> None:
        """At once, and with no way back."""
        self._load(*self._staged_in(fd, ()))

    def _staged_in(
        self, fd: int, extras: Iterable[str]
    ) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
        os.ftruncate(fd, self._size)
        staged = mmap.mmap(fd, self._size, mmap.MAP_SHARED | mmap.MAP_POPULATE)

        def view(entry: Entry) -> torch.Tensor:
            return torch.from_numpy(np.ndarray(entry.shape, entry.dtype, staged, entry.offset))

        weights = self._module.state_dict()  # it also holds its layers' versions
        weights.update((name, view(entry)) for name, entry in self.facts.entries.items())
        return weights, {name: view(self.facts.extras[name]) for name in extras}

    def _load(self, weights: dict[str, Any], extras: dict[str, torch.Tensor]) -> None:
        self._module.load_state_dict(weights)
        for name, values in extras.items():
            self._extras[name].copy_(values)


def _is_plain(value: object) -> bool:
    is_tensor = type(value) is torch.Tensor
    return is_tensor and value.layout == torch.strided and not value.is_quantized  # type: ignore[attr-defined]


class OwnWeights:
    """Of a model that is no torch module, such as a JAX model with a `load_state_dict`."""

    def __init__(self, model: LoadedModel) -> None:
        self._owner: Any = getattr(model.function, "__self__", model.function)
        self._kept: bytes | None = None  # the last update, pickled
        self.facts = WeightFacts(takes_any_nesting=True)
        if isinstance(self._owner, torch.nn.Module):
            self.facts = WeightFacts(
                "it is a module's method; serve the module, with model_method="
            )
        elif not callable(getattr(self._owner, "load_state_dict", None)):
            self.facts = WeightFacts("it is no torch module, and has no load_state_dict method")

    def prepare(self, fd: int, extras: Iterable[str]) -> Swap:
        pickled, before = contents_of(fd), self._kept
        weights, saved = pickle.loads(pickled), _save(self._owner, set())

        def undo() -> None:
            if before:  # for weights that Python cannot see
                self._owner.load_state_dict(pickle.loads(before))
            for restore in saved:
                restore()

        load = partial(self._owner.load_state_dict, weights)
        return Swap(
            load,
            undo,
            keep=partial(setattr, self, "_kept", pickled),
            is_other=before not in (None, pickled),
        )


def _save(value: Any, seen: set[int]) -> list[Callable[[], object]]:
    """Steps that make an object as it is now. A `load_state_dict` may have changed anything."""
    if id(value) in seen or isinstance(value, _NOT_SAVED):
        return []
    seen.add(id(value))
    if isinstance(value, np.ndarray):
        return [partial(np.copyto, value, value.copy())] if value.flags.writeable else []
    if isinstance(value, torch.Tensor):
        return [partial(value.detach().copy_, value.detach().to("cpu", copy=True))]
    steps: list[Callable[[], object]] = []
    if isinstance(value, dict):
        steps, items = [value.clear, partial(value.update, dict(value))], list(value.values())
    elif isinstance(value, list):
        steps, items = [value.clear, partial(value.extend, list(value))], list(value)
    else:
        items = list(value) if isinstance(value, tuple) else [getattr(value, "__dict__", None)]
    return steps + [step for item in items for step in _save(item, seen)]
