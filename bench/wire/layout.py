"""States and replies as NumPy records of one fixed dtype, so that each is a flat run of bytes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bench.errors import BadInput
from bench.wire.casting import cast, to_array
from bench.wire.nesting import KeyPath, Tree, as_tuples, dotted, flatten_state, is_plain, named

Buffer = bytes | bytearray | memoryview
STATE = "the state"  # its name in messages


@dataclass(frozen=True)
class Field:
    """One array of a state or a reply."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    is_image: bool = False  # it has its channels first, and may be given with them last
    runs_as_float16: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", as_tuples(self.path))

    @cached_property
    def name(self) -> str:
        """For messages."""
        return named(STATE, self.path)

    @cached_property
    def _dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    def fit(self, value: Any) -> np.ndarray:
        """The same values with this field's dtype and shape, or `BadInput`."""
        array = to_array(value, self.name)
        if array.shape != self.shape:
            if not (self.is_image and array.shape == (*self.shape[1:], self.shape[0])):
                raise BadInput(self._misshapen(array.shape))
            array = array.transpose(2, 0, 1)
        return cast(array, self._dtype, self.name, self.runs_as_float16)

    def _misshapen(self, shape: tuple[int, ...]) -> str:
        text = (
            f"{self.name} has shape {shape}, but the model takes {self.shape}; send one like "
            "infer.example, or give the model another example or state_size"
        )
        differing = [have != due for have, due in zip(shape, self.shape)]
        if len(shape) == len(self.shape) and sum(differing) == 1:
            text += (
                ". If its length varies, make the example the longest, pad each state to that "
                "with np.pad, and give the model a mask or the length as another input"
            )
        return text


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
            name = named("the example", path)
            array = to_array(value, name)
            if array.dtype.kind not in "fiub" or not array.size:
                raise BadInput(
                    f"{name} must be an array of numbers or booleans and not empty, "
                    f"but is {array.dtype} of shape {array.shape}"
                )
            fields.append(Field(path, array.dtype.name, array.shape))
        if not fields:
            raise BadInput("the example state is empty")
        return Layout(tree, tuple(fields))

    @cached_property
    def form(self) -> Literal["array", "tuple", "dict", "nested"]:
        """The first three are flat, and take shorter ways than through the tree."""
        tree = self.tree
        is_flat = not tree.tuple_class and all(child.kind == "array" for child in tree.children)
        return tree.kind if is_flat and tree.kind != "none" else "nested"

    @cached_property
    def dtype(self) -> np.dtype:
        # Aligned, so that torch can view each field where it lies.
        columns = [(f"f{i}", field.dtype, field.shape) for i, field in enumerate(self.fields)]
        return np.dtype(columns, align=True)

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize

    @property
    def data_bytes(self) -> int:
        """Without padding. Unlike `nbytes`, it is known even if no record could be that large."""
        return sum(math.prod(f.shape) * np.dtype(f.dtype).itemsize for f in self.fields)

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
            return dict(zip(self.tree.keys, values))
        return self.tree.unflatten(values)

    def encode(self, states: Sequence[Any]) -> bytes:
        if self.form == "array":
            return self.encode_fields([states])
        return self.encode_fields(list(zip(*[self.tree.flatten(each, STATE) for each in states])))

    def encode_fields(self, by_field: Sequence[Sequence[Any]]) -> bytes:
        """`by_field` has, for each field, its value in every state."""
        rows = np.zeros(len(by_field[0]), self.dtype)
        for field, name, values in zip(self.fields, self._column_names, by_field):
            column = rows[name]
            for row, value in enumerate(values):
                column[row] = field.fit(value)
        return rows.tobytes()

    def decode(self, data: Buffer) -> list[Any]:
        """One value a row. They own their memory."""
        columns = self.columns(np.frombuffer(bytearray(data), self.dtype))
        if self.form == "array":
            return list(columns[0])
        if self.form == "tuple":
            return list(zip(*columns))
        if self.form == "dict":
            return [dict(zip(self.tree.keys, row)) for row in zip(*columns)]
        return [self.tree.unflatten(row) for row in zip(*columns)]

    def encoder_of_one(self) -> Callable[[Any], bytes]:
        """Like `encode` for one state, but with a short way for an array that already fits.

        A worker runs this with cold caches, just after it was woken, so each step is slow.
        """
        if self.form != "array" or self.fields[0].runs_as_float16:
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


@dataclass(frozen=True)
class Signature:
    """All that an observer needs to know of the model."""

    state: Layout
    reply: Layout
    example: bytes | None  # the user's own state, encoded
    # The rest are indexes of fields, which say how an environment is played.
    action: int = 0  # the output that holds it
    carried: tuple[tuple[int, int], ...] = ()  # each input, and the output that is its next value
    masks: int | None = None  # the input that gets the environment's `action_masks()`
    episode_start: int | None = None  # the input that is true just after a reset

    def check_plain_keys(self) -> None:
        """A control call that is not pickled carries only plain values."""
        for field in (*self.state.fields, *self.reply.fields):
            if not is_plain(field.path):
                raise BadInput(
                    f"the keys of a state or a reply must be text, numbers or tuples of those, "
                    f"unlike {field.path}; for an Enum, use an IntEnum or a StrEnum"
                )

    def example_state(self) -> Any:
        """A state that fits, in memory of its own."""
        return self.state.decode(self.example or bytes(self.state.nbytes))[0]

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
