"""The agent's half of an update: copy the weights from shared memory into the served model."""

import copy
import mmap
import os
from collections.abc import Iterable

import numpy as np
import torch

from bench.devices.checking import TOLERANCES, Frozen, check_answers
from bench.engine.activity import SetUp
from bench.engine.device_setup import OpenDevice
from bench.engine.staging import Entry
from bench.errors import BadInput, RunFailed
from bench.models.files.sb3_policy import Predictor, layers_of
from bench.models.load import LoadedModel
from bench.plan.engine import EngineSpec

_ALIGNMENT = 64
_CHANGE = 0.25  # the most by which the check changes a weight, as a share of it


class Weights:
    """Updates the weights in place, since CUDA graphs and compiled code hold their addresses."""

    def __init__(self, model: LoadedModel, fd: int) -> None:
        self._module = module = model.weighted
        self._extras = model.module.extras() if isinstance(model.module, Predictor) else {}
        self.extras: dict[str, Entry] = {}
        self.layers = layers_of(model.module.policy) if isinstance(model.module, Predictor) else {}
        self.entries: dict[str, Entry] = {}
        self.fixed_because: str | None = None
        if module is None:
            self.fixed_because = "it is no torch module"
            return
        self._staged, size = module.state_dict(), 0
        by_memory: dict[object, Entry] = {}
        for name, tensor in self._staged.items():
            if not _is_plain(tensor):
                self.fixed_because = f"its state_dict's {name!r} is no plain tensor"
                return
            is_reduced = tensor.is_floating_point() and tensor.itemsize < 4
            dtype = np.dtype("float32" if is_reduced else str(tensor.dtype).removeprefix("torch."))
            memory = (tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype)
            if memory not in by_memory:
                is_half = tensor.dtype == torch.float16
                by_memory[memory] = Entry(tuple(tensor.shape), dtype.name, size, is_half)
                size += (tensor.numel() * dtype.itemsize // _ALIGNMENT + 1) * _ALIGNMENT
            self.entries[name] = by_memory[memory]
        for name, tensor in self._extras.items():
            self.extras[name] = Entry(tuple(tensor.shape), "float64", size)
            size += 8 * tensor.numel()
        os.ftruncate(fd, size + 1)  # it takes no memory before the first update
        shared = mmap.mmap(fd, size + 1)

        def view(entry: Entry) -> torch.Tensor:
            return torch.from_numpy(np.ndarray(entry.shape, entry.dtype, shared, entry.offset))

        for name, entry in self.entries.items():
            self._staged[name] = view(entry)
        self._staged_extras = {name: view(entry) for name, entry in self.extras.items()}

    def load(self, extras: Iterable[str]) -> None:
        """Copy the staged weights and those extras into the model, between two batches."""
        assert self._module is not None
        self._module.load_state_dict(self._staged)
        for name in extras:
            self._extras[name].copy_(self._staged_extras[name])


def _is_plain(value: object) -> bool:
    is_tensor = type(value) is torch.Tensor
    return is_tensor and value.layout == torch.strided and not value.is_quantized  # type: ignore[attr-defined]


@torch.inference_mode()
def check_updates_arrive(opened: OpenDevice, spec: EngineSpec, set_up: SetUp) -> None:
    """Change the weights for a moment, and check that the device's answers follow.

    Graphs and compiled code might hold a copy of the weights, and go on serving that.
    """
    flags = ["--cuda_graphs True"] if spec.server.cuda_graphs else []
    if spec.model.compile != "none":
        flags.append(f"--compile {spec.model.compile}")
    module, what = opened.model.weighted, " and ".join(flags)
    if not flags or module is None:
        return
    refusal = f"with {what}, updates of the weights would not reach the served model"
    if spec.model.compile != "none" and torch._inductor.config.freezing:
        raise BadInput(f"{refusal}, since inductor is set to freeze them; turn its `freezing` off")
    set_up.begin("checking that updates arrive")
    saved = module.state_dict()
    for name, tensor in saved.items():
        saved[name] = tensor.to("cpu", copy=True)
    changed, generator = copy.copy(saved), torch.Generator().manual_seed(0)
    for name, _ in module.named_parameters(remove_duplicate=False):
        if name in saved and saved[name].is_floating_point():
            noise = torch.rand(saved[name].shape, generator=generator)
            changed[name] = saved[name] * (1 + _CHANGE * (2 * noise - 1))
    module.load_state_dict(changed)
    device, tolerance = opened.device, TOLERANCES[spec.model.precision]
    try:
        where, capacity = torch.device(device.name), spec.batch_limit
        check_answers(device, opened.model, where, capacity, tolerance, what, set_up.advance)
    except Frozen:
        raise
    except RunFailed as error:
        raise BadInput(f"{refusal}; serve it without that. After one, {error}") from None
    module.load_state_dict(saved)
