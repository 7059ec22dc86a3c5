"""Call a model as it expects: from a tensor for each field of a state, to its own output."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.wire.casting import to_array
from bench.wire.layout import Layout, decode_texts
from bench.wire.nesting import KeyPath, flatten_output

Run = Callable[[list[torch.Tensor]], Any]
OUTPUT = "the model's output"  # its name in messages


def runner(
    function: Callable[..., Any],
    state: Layout,
    batch_second: Collection[KeyPath],
    dtype: torch.dtype | None,
    takes_numpy: bool,
) -> Run:
    """With `dtype`, floating-point states are cast to it."""
    moved = [field.path in batch_second for field in state.fields]
    texts = [index for index, field in enumerate(state.fields) if field.is_text]
    is_spread, is_dict, build = _is_spread(function, state), state.tree.kind == "dict", state.build

    def run(inputs: list[Any]) -> Any:
        if dtype:
            inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        if batch_second:
            inputs = [x.transpose(0, 1).contiguous() if m else x for x, m in zip(inputs, moved)]
        if takes_numpy:
            inputs = [x.numpy() for x in inputs]
        for index in texts:
            inputs = inputs.copy()
            inputs[index] = decode_texts(to_array(inputs[index], "text"))
        if not is_spread:
            return function(build(inputs))
        return function(**build(inputs)) if is_dict else function(*build(inputs))

    return run


def with_autocast(run: Run, device: torch.device, dtype: torch.dtype) -> Run:
    def run_with_autocast(inputs: list[torch.Tensor]) -> Any:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return run(inputs)

    return run_with_autocast


def state_by_state(run: Run) -> Run:
    """Run a model with a fixed batch size of 1 on each state, and join its outputs."""

    def run_each(inputs: list[torch.Tensor]) -> Any:
        rows = []
        for row in range(len(inputs[0])):
            outputs, tree = flatten_output(run([x[row : row + 1] for x in inputs]))
            rows.append([_batch_first(as_tensor(output)) for output in outputs.values()])
        return tree.unflatten(each[0] if len(rows) == 1 else torch.cat(each) for each in zip(*rows))

    return run_each


def batch_axis(shape: Sequence[object], file: str, name: str, remedy: str) -> tuple[int, bool]:
    """Where an input of a model file has its batch, and whether that is fixed at size 1."""
    for axis, size in enumerate(shape[:2]):
        if not isinstance(size, int):
            return axis, False
    if (fixed := _axis_of_one(shape)) is None:
        raise BadInput(
            f"{file} has a fixed batch size: its input {name!r} is {list(shape)}; {remedy}"
        )
    return fixed, True


def _axis_of_one(shape: Sequence[object]) -> int | None:
    """Where an array of a fixed batch of 1 has that batch, unless it was squeezed out."""
    return next(
        (axis for axis, size in enumerate(shape[:2]) if type(size) is int and size == 1), None
    )


def _batch_first(output: torch.Tensor) -> torch.Tensor:
    axis = _axis_of_one(output.shape)
    return output[None] if axis is None else output.transpose(0, axis)


def as_tensor(output: Any) -> torch.Tensor:
    """An array of any library. Reading it waits for a library that computes in the background."""
    if isinstance(output, torch.Tensor):
        return output
    return torch.from_numpy(np.require(to_array(output, OUTPUT), requirements=("C", "W")))


def parameter_names(function: Callable[..., Any]) -> list[str]:
    signature = _signature(function)
    return list(signature.parameters) if signature else []


def _is_spread(function: Callable[..., Any], state: Layout) -> bool:
    """Whether a dict becomes keyword arguments, or a tuple positional ones."""
    if state.form == "array":
        return False
    signature = _signature(function)
    if signature is None:
        return True
    try:
        if state.tree.kind == "dict":
            signature.bind(**dict.fromkeys(state.tree.keys))
        else:
            signature.bind(*state.tree.keys)
        return True
    except TypeError as error:
        cause = error
    try:
        signature.bind(state)
    except TypeError:
        raise BadInput(
            f"the model takes ({', '.join(signature.parameters)}), but its state is "
            f"{state.describe()}: {cause}; return an example with an entry for each argument"
        ) from None
    return False


def _signature(function: Any) -> inspect.Signature | None:
    if isinstance(function, torch.nn.Module):
        function = function.forward
    if isinstance(function, torch.ScriptMethod):
        kind, required = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.empty
        return inspect.Signature(
            [
                inspect.Parameter(
                    arg.name, kind, default=None if arg.has_default_value() else required
                )
                for arg in function.schema.arguments[1:]
            ]
        )
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None
