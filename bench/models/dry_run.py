"""Learn what a model returns, and where it has the batch, by calling it at two batch sizes."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.models.calling import OUTPUT, Run, as_tensor
from bench.wire.casting import to_array
from bench.wire.layout import Field, Layout, Signature
from bench.wire.nesting import KeyPath, Tree, flatten_output, named

SIZES = (2, 3)  # two, so that another dimension cannot pass for the batch by coincidence
_MOST_GUESSES = 32


@dataclass(frozen=True)
class Outputs:
    reply: Layout
    batch_second: frozenset[KeyPath]  # those that have the batch in dimension 1
    are_tensors: bool

    def after(self, run: Run) -> Callable[[list[torch.Tensor]], list[torch.Tensor]]:
        """`run`, returning a batch-first tensor for each field of the reply."""
        flatten = self.reply.tree.flatten
        moved = [field.path in self.batch_second for field in self.reply.fields]

        def call_plain(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            return flatten(run(inputs), OUTPUT)

        def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
            tensors = map(as_tensor, flatten(run(inputs), OUTPUT))
            return [x.transpose(0, 1) if m else x for x, m in zip(tensors, moved)]

        return call_plain if self.are_tensors and not self.batch_second else call


def draw_inputs(signature: Signature, size: int, device: torch.device) -> list[torch.Tensor]:
    """A batch of valid states, and the same one every time."""
    rows = np.frombuffer(signature.draw(size, np.random.default_rng(0)), signature.state.dtype)
    return [torch.from_numpy(column.copy()).to(device) for column in signature.state.columns(rows)]


def dry_run(run: Run, signature: Signature, device: torch.device, reduced: bool) -> Outputs:
    """Call the model to find its outputs. Only the state of `signature` is read."""
    found = []
    for size in SIZES:
        inputs = draw_inputs(signature, size, device)
        with torch.inference_mode():
            found.append(flatten_output(run(inputs)))
    (small, tree), (large, other_tree) = found
    _check_nesting(tree, other_tree)
    fields, batch_second = [], set()
    for path in small:
        name = named(OUTPUT, path)
        one, other = _tensor(small[path], name), _tensor(large[path], name)
        dimension = _batch_dimension(tuple(one.shape), tuple(other.shape), name)
        if dimension:
            batch_second.add(path)
        # NumPy has no bfloat16, and a worker should not have to know the agent's precision.
        widen = one.dtype == torch.bfloat16 or (reduced and one.dtype == torch.float16)
        dtype = "float32" if widen else str(one.dtype).removeprefix("torch.")
        fields.append(Field(path, dtype, tuple(one.select(dimension, 0).shape)))
    are_tensors = all(isinstance(value, torch.Tensor) for value in small.values())
    if not are_tensors:
        fields = _widened(fields, run, draw_inputs(signature, SIZES[1], device))
    return Outputs(Layout(tree, tuple(fields)), frozenset(batch_second), are_tensors)


def guesses_of_batch_second(state: Layout) -> Iterator[frozenset[KeyPath]]:
    """The inputs that might have the batch in dimension 1: none, and then the likeliest first.

    A recurrent state is never the first input, and has layers as well as units.
    """
    inputs: dict[KeyPath, list[KeyPath]] = {}
    for field in state.fields[1:]:
        if len(field.shape) >= 2:
            inputs.setdefault(field.path[:1], []).append(field.path)
    yield frozenset()
    choices = itertools.chain.from_iterable(
        itertools.combinations(inputs.values(), count) for count in range(len(inputs), 0, -1)
    )
    for choice in itertools.islice(choices, _MOST_GUESSES):
        yield frozenset(path for paths in choice for path in paths)


def _widened(fields: list[Field], run: Run, inputs: list[torch.Tensor]) -> list[Field]:
    """NumPy infers a dtype from the values, so `max(0, x)` gives integers until x is positive."""
    for factor in (-10, 10):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):  # it may refuse these
            outputs, _ = flatten_output(
                run([x * factor if x.is_floating_point() else x.clone() for x in inputs])
            )
            dtypes = [to_array(outputs[field.path], OUTPUT).dtype for field in fields]
            fields = [
                replace(field, dtype=np.promote_types(field.dtype, dtype).name)
                if dtype.kind in "fiu"
                else field
                for field, dtype in zip(fields, dtypes)
            ]
    return fields


def _check_nesting(small: Tree, large: Tree) -> None:
    if not small.paths():
        raise BadInput("the model returns nothing")
    if small.paths() != large.paths():
        raise BadInput(
            f"the model's reply depends on the batch size: it has {len(small.paths())} outputs, "
            f"then {len(large.paths())} or others; return arrays that each hold the whole batch"
        )


def _tensor(value: Any, name: str) -> torch.Tensor:
    try:
        return as_tensor(value)
    except (TypeError, ValueError):
        raise BadInput(
            f"{name} is {type(value).__name__}; return arrays, or dicts and tuples of them"
        ) from None


def _batch_dimension(small: tuple[int, ...], large: tuple[int, ...], name: str) -> int:
    changes = {i: sizes for i, sizes in enumerate(zip(small, large)) if sizes[0] != sizes[1]}
    if len(small) == len(large) and 0 not in small and changes in ({0: SIZES}, {1: SIZES}):
        return next(iter(changes))
    if small == large and SIZES[0] in small[:2]:
        raise BadInput(
            f"{name} had shape {small} for a batch of {SIZES[0]}, and again for one of {SIZES[1]}. "
            "If the model answers from a queue of actions that it planned earlier, return the "
            "whole chunk and queue it in the worker; else return one row for each state"
        )
    raise BadInput(
        f"{name} must have the batch in dimension 0 or 1, and no other size that depends on it: "
        f"a batch of {SIZES[0]} gave shape {small}, and one of {SIZES[1]} gave {large}"
    )
