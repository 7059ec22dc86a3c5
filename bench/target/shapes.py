"""Match our states and replies with the inputs and outputs that a target has. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.plan import rules
from bench.target.contract import Input
from bench.target.messages import Answer
from bench.wire import oip, openpi
from bench.wire.layout import Field, Layout
from bench.wire.names import Name, names_in, squeezed

Declared = Sequence[oip.TensorMetadata]


def example_from(declared: Declared) -> Any:
    """A state with the inputs that the metadata declares, or None if a size is left open."""
    example: dict[str, Any] = {}
    for tensor in declared:
        shape, dtype = tensor.shape[tensor.shape[:1] == (-1,) :], _dtype_of(tensor)
        if min(shape, default=1) < 1 or (tensor.datatype == oip.TEXT and squeezed(shape)):
            return None
        rules.check_example(int(np.prod(shape, dtype=object)) * dtype.itemsize)
        example[tensor.name] = "" if tensor.datatype == oip.TEXT else np.zeros(shape, dtype)
    return example.get(oip.STATE, example) if len(example) == 1 else example or None


def with_declared_dtypes(state: Layout, declared: Declared) -> Layout:
    """An example's float64 is rarely meant, so the server's own dtypes are drawn and sent."""
    inputs = oip_inputs(state, declared)
    fields = (f if f.is_text else replace(f, dtype=i.dtype) for f, i in zip(state.fields, inputs))
    return replace(state, fields=tuple(fields))


def openpi_inputs(state: Layout) -> list[Input]:
    return [
        Input(name, *_dtype_and_shape(field))
        for name, field in zip(names_in(state, openpi.STATE), state.fields)
    ]


def oip_inputs(state: Layout, declared: Declared) -> list[Input]:
    names = [".".join(name) for name in names_in(state, oip.STATE)]
    if not declared:
        kinds = map(_dtype_and_shape, state.fields)
        return [Input((name,), dtype, (-1, *shape)) for name, (dtype, shape) in zip(names, kinds)]
    by_name = {tensor.name: tensor for tensor in declared}
    if not by_name.keys() >= set(names):
        if len(names) != len(declared) or (len(names) > 1 and state.form != "tuple"):
            raise BadInput(
                f"it takes {_listed(declared)}, but the state is {state.describe()}; give its "
                "arrays those names"
            )
        names = list(by_name)  # a lone array, or a tuple's in their order
    return [_input(field, by_name[name]) for name, field in zip(names, state.fields)]


def reply_from(answer: Answer, is_openpi: bool, has_batch_axis: bool) -> tuple[Layout, list[Name]]:
    """The layout of a target's answer to one state, and its outputs in that layout's order."""
    arrays = {
        name: array[0] if has_batch_axis and array.shape[:1] == (1,) else array
        for name, array in answer.arrays.items()
    }
    if list(arrays) == [() if is_openpi else (oip.REPLY,)]:
        return Layout.of(*arrays.values()), list(arrays)
    nested: dict[str, Any] = {}
    for (*parents, key), array in arrays.items():
        inner = nested
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = array
    layout = Layout.of(nested)
    return layout, [field.path for field in layout.fields]


def outputs_for(reply: Layout, answer: Answer, is_openpi: bool) -> list[Name]:
    """The target's output for each of the user's model's: by name, or else by position."""
    names = names_in(reply, openpi.REPLY if is_openpi else oip.REPLY)
    names = names if is_openpi else [(".".join(name),) for name in names]
    if answer.arrays.keys() >= set(names):
        return names
    if len(names) == len(answer.arrays) and (len(names) == 1 or reply.form == "tuple"):
        return list(answer.arrays)
    theirs = ", ".join(f"{'.'.join(name)}: {list(a.shape)}" for name, a in answer.arrays.items())
    raise BadInput(
        f"it gives {theirs}, but the model gives {reply.describe()}; return a dict with those "
        "names from the model, or leave --model out"
    )


def _dtype_and_shape(field: Field) -> tuple[str, tuple[int, ...]]:
    return ("object", ()) if field.is_text else (field.dtype, field.shape)


def _dtype_of(tensor: oip.TensorMetadata) -> np.dtype:
    if tensor.datatype not in oip.DTYPES:
        raise BadInput(f"it takes {_listed([tensor])}, and NumPy has no such datatype")
    return oip.DTYPES[tensor.datatype]


def _input(field: Field, tensor: oip.TensorMetadata) -> Input:
    (dtype, own), theirs = _dtype_and_shape(field), _dtype_of(tensor)

    def fits(declared: tuple[int, ...]) -> bool:
        return len(declared) == len(own) and all(d in (-1, o) for d, o in zip(declared, own))

    shape: tuple[int, ...] | None = None
    is_batched = tensor.shape[:1] == (-1,)
    if is_batched and fits(tensor.shape[1:]):
        shape = (-1, *own)
    elif fits(tensor.shape):
        shape = own
    elif squeezed(tensor.shape[is_batched:]) == squeezed(own):
        shape = tensor.shape
    is_same_kind = np.can_cast(dtype, theirs, "same_kind") and field.is_text == theirs.hasobject
    if shape is None or not is_same_kind:
        ours = "text" if field.is_text else f"{dtype}{list(own)}"
        raise BadInput(f"it takes {_listed([tensor])}, but {field.name} is {ours}")
    return Input((tensor.name,), theirs.name, shape)


def _listed(declared: Declared) -> str:
    return ", ".join(f"{each.name}: {each.datatype}{list(each.shape)}" for each in declared)
