"""Torch's own formats: `.pt2` from torch.export, and `.pt` from TorchScript or `torch.save`."""

import inspect
import logging
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.models.calling import batch_axis
from bench.models.preparing import from_gpus_to
from bench.models.source import Source
from bench.wire.nesting import flatten_output

_EXPORT_AGAIN = (
    "export it with an example batch of 2 or more and with dynamic_shapes, such as "
    "({0: torch.export.Dim('batch')},)"
)


class _ByName(torch.nn.Module):
    """An exported program takes each argument only as it was exported: by position, or by name."""

    def __init__(self, program: torch.nn.Module, positional: list[str]) -> None:
        super().__init__()
        self.program, self._positional = program, positional

    def forward(self, **inputs: Any) -> Any:
        args = [inputs.pop(name) for name in self._positional]
        return self.program(*args, **inputs)


def read_exported(path: Path, device: torch.device) -> Source:
    """The state is its one argument, the tuple of several, or a dict if any was given by name."""
    from torch.export.passes import move_to_device_pass

    logging.disable(logging.WARNING)  # a failure is logged at length, and then raised
    try:
        program = move_to_device_pass(torch.export.load(path), device)
    finally:
        logging.disable(logging.NOTSET)
    module: torch.nn.Module = program.module()
    nodes = {node.name: node for node in program.graph.nodes}
    traced = [nodes.get(name) for name in program.graph_signature.user_inputs]
    args, kwargs = program.call_spec.in_spec.unflatten(traced)
    saved_args, saved_kwargs = program.example_inputs or (None, None)
    names = list(inspect.signature(module.forward).parameters)[: len(args)]
    model = _ByName(module, names) if kwargs else module
    leaves, tree = flatten_output(_as_state(args, kwargs, names))
    saved = flatten_output(_as_state(saved_args, saved_kwargs, names))[0] if saved_args else {}
    values, batch_second, is_fixed = [], set(), False
    for key_path, node in leaves.items():
        fake = node.meta["val"]
        axis, has_one_row = batch_axis(fake.shape, path.name, node.name, _EXPORT_AGAIN)
        is_fixed |= has_one_row
        if axis == 1:
            batch_second.add(key_path)
        batch = saved.get(key_path)
        if batch is None:
            batch = torch.zeros([int(size) for size in fake.shape], dtype=fake.dtype)
        values.append(batch.select(axis, 0).numpy(force=True))
    example = tree.unflatten(values)
    return Source(
        model,
        example,
        frozenset(batch_second),
        tuple(names),
        wrapped=module,
        fixed_batch_remedy=_EXPORT_AGAIN if is_fixed else None,
    )


def _as_state(args: Any, kwargs: Any, names: list[str]) -> Any:
    if kwargs:
        return dict(zip(names, args)) | kwargs
    return args[0] if len(args) == 1 else args


def read_saved(path: Path, device: torch.device) -> Source:
    if _has_entry(path, "constants.pkl"):  # only TorchScript has that
        if not hasattr(torch.jit, "load"):
            raise BadInput(
                f"{path.name} is TorchScript, which torch {torch.__version__} no longer reads; "
                "save the model with torch.export, or use an older torch"
            )
        module = torch.jit.load(path, map_location=device)
        return Source(module, _traced_example(path))
    try:
        saved = torch.load(path, map_location=from_gpus_to(device), weights_only=False)
    except (AttributeError, ImportError) as error:
        raise BadInput(
            f"{path.name} is pickled, and needs the code of its classes: {error}; load it in a "
            "function of a file that has them, as --model FILE.py:NAME"
        ) from None
    if isinstance(saved, torch.nn.Module):
        return Source(saved)
    holds = "only weights, without the network's code"
    if not isinstance(saved, Mapping):
        holds = f"a {type(saved).__name__}, not a model"
    raise BadInput(
        f"{path.name} holds {holds}; write a function that builds the network and calls "
        "load_state_dict, and pass --model FILE.py:NAME"
    )


def _has_entry(path: Path, file: str) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(f"/{file}") for name in archive.namelist())


def _traced_example(path: Path) -> Any:
    """A traced module's file has the shapes of its inputs; a scripted one's has none."""
    if not _has_entry(path, "traced_inputs.pkl"):
        return None
    try:
        graph = torch.jit.load(path, map_location="cpu", _restore_shapes=True).graph
        kinds = [value.type() for value in graph.inputs()][1:]
        arrays = [torch.zeros(kind.sizes()[1:], dtype=kind.dtype()).numpy() for kind in kinds]
    except (AttributeError, RuntimeError, TypeError):  # some input is no plain tensor
        return None
    # A mask that allows nothing may be no valid state.
    arrays = [np.ones_like(array) if array.dtype == bool else array for array in arrays]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)
