"""States and replies as NumPy records of one fixed dtype, so that each is a flat run of bytes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bench.errors import BadInput
from bench.serving.nesting import KeyPath, Tree, dotted, flatten_state, named, pick

Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Field:
    path: KeyPath
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    tree: Tree
    fields: tuple[Field, ...]

    @staticmethod
    def of(example: Any) -> "Layout":
        """The layout of one unbatched array, or of any nesting of dicts and tuples around them."""
        leaves, tree = flatten_state(example)
        fields = []
        for path, value in leaves.items():
            array = np.asarray(value)
            if array.dtype.kind not in "fiub" or not array.size:
                raise BadInput(
                    f"{_state(path)} must be an array of numbers or booleans and not empty, "
                    f"but is {array.dtype} of shape {array.shape}"
                )
            fields.append(Field(path, array.dtype.name, array.shape))
        if not fields:
            raise BadInput("the example state is empty")
        return Layout(tree, tuple(fields))

    @cached_property
    def form(self) -> Literal["array", "tuple", "dict", "nested"]:
        """The first three are flat, and take shorter ways than through the tree."""
        if self.tree.is_leaf():
            return "array"
        if not all(child.is_leaf() for child in self.tree.children()):
            return "nested"
        return "dict" if self.tree.type is dict else "tuple"

    @cached_property
    def keys(self) -> list[Any]:
        """Those of the outermost dict, or the indexes of the outermost tuple."""
        return self.tree.entries()

    @cached_property
    def dtype(self) -> np.dtype:
        # Aligned, so that torch can view each field where it lies.
        columns = [(f"f{i}", field.dtype, field.shape) for i, field in enumerate(self.fields)]
        return np.dtype(columns, align=True)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize

    @property
    def offsets(self) -> list[int]:
        """Where each field starts in a record."""
        return [place[1] for place in (self.dtype.fields or {}).values()]

    def describe(self) -> str:
        return ", ".join(
            f"{f'{dotted(f.path)}: ' if f.path else ''}{f.dtype}{list(f.shape)}"
            for f in self.fields
        )

    def columns(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[name] for name in self._column_names]

    def build(self, values: Sequence[Any]) -> Any:
        """From one value for each field, the nesting that the user knows."""
        if self.form == "array":
            return values[0]
        if self.form == "tuple":
            return tuple(values)
        if self.form == "dict":
            return dict(zip(self.keys, values))
        return self.tree.unflatten(values)

    def encode(self, states: Sequence[Any]) -> bytes:
        if self.form == "array":
            return self.encode_fields([states])
        if self.form == "dict":
            self._check_keys(states)
            return self.encode_fields([[state[key] for state in states] for key in self.keys])
        return self.encode_fields([_of_each(states, field.path) for field in self.fields])

    def encode_fields(self, by_field: Sequence[Sequence[Any]]) -> bytes:
        """`by_field` has, for each field, its value in every state."""
        rows = np.zeros(len(by_field[0]), self.dtype)
        for field, name, values in zip(self.fields, self._column_names, by_field):
            column = rows[name]
            for row, given in enumerate(values):
                value = np.asarray(given)
                if value.shape != field.shape or value.dtype != column.dtype:
                    _check_fits(value, field)
                column[row] = value
        return rows.tobytes()

    def decode(self, data: Buffer) -> list[Any]:
        """One value a row. They own their memory."""
        columns = self.columns(np.frombuffer(bytearray(data), self.dtype))
        if self.form == "array":
            return list(columns[0])
        if self.form == "tuple":
            return list(zip(*columns))
        if self.form == "dict":
            return [dict(zip(self.keys, row)) for row in zip(*columns)]
        return [self.tree.unflatten(row) for row in zip(*columns)]

    def encoder_of_one(self) -> Callable[[Any], bytes]:
        """Like `encode` for one state, but with a short way for an array that already fits.

        A worker runs this with cold caches, just after it was woken, so each step is slow.
        """
        if self.form != "array":
            return lambda state: self.encode([state])
        dtype, shape, array = np.dtype(self.fields[0].dtype), self.fields[0].shape, np.ndarray

        def encode(state: Any) -> bytes:
            if type(state) is array and state.dtype == dtype and state.shape == shape:
                return state.tobytes()
            return self.encode([state])

        return encode

    def decoder_of_one(self) -> Callable[[Buffer], Any]:
        """Like `decode` for one row."""
        if self.form != "array":
            return lambda data: self.decode(data)[0]
        dtype, shape = np.dtype(self.fields[0].dtype), self.fields[0].shape
        if shape:
            return lambda data: np.ndarray(shape, dtype, bytearray(data))
        scratch = np.zeros(1, dtype)  # so a decoder is for one thread at a time
        scratch_bytes = scratch.view(np.uint8).data

        def decode_number(data: Buffer) -> Any:
            scratch_bytes[:] = data
            return scratch[0]

        return decode_number

    @cached_property
    def _column_names(self) -> tuple[str, ...]:
        return self.dtype.names or ()

    def _check_keys(self, states: Sequence[Any]) -> None:
        keys = set(self.keys)
        for state in states:
            if not isinstance(state, Mapping) or state.keys() != keys:
                found = list(state) if isinstance(state, Mapping) else type(state).__name__
                raise BadInput(f"a state must be a dict of {self.keys}, but is {found}")


@dataclass(frozen=True)
class Signature:
    """All that an observer needs to know of the model."""

    state: Layout
    reply: Layout
    example: bytes | None  # the user's own state, encoded
    # Each pair is a field of the state, and the field of the reply that is its next value.
    carried: tuple[tuple[int, int], ...] = ()

    def draw(self, count: int, rng: np.random.Generator) -> bytes:
        """Random states. Integers and masks of a user's example are kept: others may be invalid."""
        rows = np.zeros(count, self.state.dtype)
        if self.example is not None:
            rows[:] = np.frombuffer(self.example, self.state.dtype)
        for column in self.state.columns(rows):
            if column.dtype.kind == "f":
                column[:] = rng.random(column.shape, np.float32)
            elif self.example is None:
                high = 256 if column.dtype == np.uint8 else 2
                column[:] = rng.integers(high, size=column.shape, dtype=np.uint8)
        return rows.tobytes()


def _state(path: KeyPath) -> str:
    return named("the state's", path) if path else "the state"


def _of_each(states: Sequence[Any], path: KeyPath) -> list[Any]:
    try:
        return [pick(state, path) for state in states]
    except (LookupError, TypeError):
        raise BadInput(
            f"{_state(path)} is missing; nest each state as the model's example is"
        ) from None


def _check_fits(value: np.ndarray, field: Field) -> None:
    if value.shape != field.shape:
        remedy = "set --state_size, or return an example with the model"
        differing = [have != due for have, due in zip(value.shape, field.shape)]
        if value.ndim == len(field.shape) and sum(differing) == 1:
            remedy += (
                ". If its length varies, make the example the longest, pad each state to that "
                "with np.pad, and give the model a mask or the length as another input"
            )
        raise BadInput(
            f"{_state(field.path)} has shape {value.shape}, but the model takes {field.shape}; "
            + remedy
        )
    wanted = np.dtype(field.dtype)
    if value.dtype.kind not in "fiub" or (
        wanted.kind != "f" and not np.array_equal(value.astype(wanted), value)
    ):
        raise BadInput(
            f"{_state(field.path)} is {value.dtype}, with values that {wanted} cannot hold; "
            "set --state_dtype, or return an example with the model"
        )
