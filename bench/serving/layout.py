"""States and replies as NumPy records of one fixed dtype, so that each is a flat run of bytes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bench.errors import BadInput

Buffer = bytes | bytearray | memoryview


@dataclass(frozen=True)
class Field:
    key: Any  # a dict's key, a tuple's index, or None for a lone array
    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    form: Literal["array", "tuple", "dict"]
    fields: tuple[Field, ...]

    @staticmethod
    def of(example: Any) -> "Layout":
        """The layout of one unbatched array, or of a dict of them."""
        is_dict = isinstance(example, Mapping)
        fields = []
        for key, value in example.items() if is_dict else [(None, example)]:
            array = np.asarray(value)
            if array.dtype.kind not in "fiub" or not array.size:
                raise BadInput(
                    f"{_state(key)} must be an array of numbers or booleans and not empty, "
                    f"but is {array.dtype} of shape {array.shape}"
                )
            fields.append(Field(key, array.dtype.name, array.shape))
        if not fields:
            raise BadInput("the example state is an empty dict")
        return Layout("dict" if is_dict else "array", tuple(fields))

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
            f"{'' if f.key is None else f'{f.key}: '}{f.dtype}{list(f.shape)}" for f in self.fields
        )

    def columns(self, rows: np.ndarray) -> list[np.ndarray]:
        return [rows[f"f{i}"] for i in range(len(self.fields))]

    def encode(self, states: Sequence[Any]) -> bytes:
        rows = np.zeros(len(states), self.dtype)
        if self.form == "dict":
            self._check_keys(states)
        for field, column in zip(self.fields, self.columns(rows)):
            for row, state in enumerate(states):
                value = np.asarray(state[field.key] if self.form == "dict" else state)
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
        keys = [field.key for field in self.fields]
        return [dict(zip(keys, row)) for row in zip(*columns)]

    def _check_keys(self, states: Sequence[Any]) -> None:
        keys = {field.key for field in self.fields}
        for state in states:
            if not isinstance(state, Mapping) or state.keys() != keys:
                found = list(state) if isinstance(state, Mapping) else type(state).__name__
                raise BadInput(f"a state must be a dict of {sorted(keys)}, but is {found}")


@dataclass(frozen=True)
class Signature:
    """All that an observer needs to know of the model."""

    state: Layout
    reply: Layout
    example: bytes | None  # the user's own state, encoded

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


def _state(key: Any) -> str:
    return "the state" if key is None else f"the state's {key!r}"


def _check_fits(value: np.ndarray, field: Field) -> None:
    if value.shape != field.shape:
        raise BadInput(
            f"{_state(field.key)} has shape {value.shape}, but the model takes {field.shape}; "
            "set --state_size, or return an example with the model"
        )
    wanted = np.dtype(field.dtype)
    if value.dtype.kind not in "fiub" or (
        wanted.kind != "f" and not np.array_equal(value.astype(wanted), value)
    ):
        raise BadInput(
            f"{_state(field.key)} is {value.dtype}, with values that {wanted} cannot hold; "
            "set --state_dtype, or return an example with the model"
        )
