"""States and replies as NumPy records of one fixed dtype, so that each is a flat run of bytes."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np

from bench.errors import BadInput
from bench.wire.casting import cast, to_array
from bench.wire.nesting import KeyPath, Tree, as_tuples, dotted, flatten_state, is_plain, named

Buffer = bytes | bytearray | memoryview
STATE = "the state"  # its name in messages
TEXT_BYTES = 4096
_TEXT_FILLER = b"\xff"  # UTF-8 never has this byte


@dataclass(frozen=True)
class Field:
    """One array of a state or a reply. Text is an array of its bytes, filled up to one length."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    is_image: bool = False  # it has its channels first, and may be given with them last
    runs_as_float16: bool = False
    is_text: bool = False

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
        if self.is_text:
            return encode_text(value, self.name)
        array = to_array(value, self.name)
        if array.shape != self.shape:
            if not self._has_channels_last(array.shape):
                raise BadInput(self._misshapen(array.shape))
            array = array.transpose(2, 0, 1)
        return cast(array, self._dtype, self.name, self.runs_as_float16)

    def fit_stacked(self, values: Any) -> np.ndarray:
        """Like `fit`, for any number of values along a leading axis."""
        if self.is_text:
            if _is_text(values) or not isinstance(values, Iterable):
                raise BadInput(f"{self.name} must be a list of str, with one for each state")
            return np.array([self.fit(text) for text in values], np.uint8).reshape(-1, TEXT_BYTES)
        array = to_array(values, self.name)
        if not array.ndim or array.shape[1:] != self.shape:
            if not self._has_channels_last(array.shape[1:]):
                raise BadInput(
                    f"{self.name} has shape {array.shape}, but stacked states need "
                    f"({', '.join(map(str, ('N', *self.shape)))}), with the states along axis 0"
                )
            array = array.transpose(0, 3, 1, 2)
        return cast(array, self._dtype, self.name, self.runs_as_float16)

    def _has_channels_last(self, shape: tuple[int, ...]) -> bool:
        return self.is_image and shape == (*self.shape[1:], self.shape[0])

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


def encode_text(text: Any, name: str) -> np.ndarray:
    if not _is_text(text):
        raise BadInput(f"{name} must be a str, but is {type(text).__name__}")
    try:
        data = str.encode(text.item() if isinstance(text, np.ndarray) else text)
    except UnicodeEncodeError as error:
        raise BadInput(f"{name} is no valid text: {error.reason}") from None
    if len(data) > TEXT_BYTES:
        raise BadInput(f"{name} has {len(data):,} bytes of text, past the limit of {TEXT_BYTES:,}")
    return np.frombuffer(data.ljust(TEXT_BYTES, _TEXT_FILLER), np.uint8)


def decode_texts(rows: np.ndarray) -> list[str]:
    return [row.tobytes().rstrip(_TEXT_FILLER).decode(errors="replace") for row in rows]


def _is_text(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray)
    return value.dtype.kind == "U" and not value.ndim if is_array else isinstance(value, str)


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
            if _is_text(value):
                fields.append(Field(path, "uint8", (TEXT_BYTES,), is_text=True))
                continue
            name = named("the example", path)
            array = to_array(value, name)
            if array.dtype.kind not in "fiub" or not array.size:
                raise BadInput(
                    f"{name} must be a str, or an array of numbers or booleans that is not empty, "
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
        return [field[1] for field in (self.dtype.fields or {}).values()]

    def describe(self) -> str:
        return ", ".join(
            (f"{dotted(f.path)}: " if f.path else "")
            + ("text" if f.is_text else f"{f.dtype}{list(f.shape)}")
            for f in self.fields
        )

    @cached_property
    def has_text(self) -> bool:
        return any(field.is_text for field in self.fields)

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

    def encode_stacked(self, states: Any) -> memoryview:
        """From one nesting whose arrays have the states along their leading axis."""
        values = self.tree.flatten(states, STATE)
        arrays = [field.fit_stacked(value) for field, value in zip(self.fields, values)]
        count = len(arrays[0])
        rows = np.empty(count, self.dtype) if self._is_dense else np.zeros(count, self.dtype)
        for field, name, array in zip(self.fields, self._column_names, arrays):
            if len(array) != count:
                first = self.fields[0].name
                raise BadInput(f"{field.name} has {len(array)} states, but {first} has {count}")
            rows[name] = array
        return rows.view(np.uint8).data

    def decode_stacked(self, data: bytearray) -> Any:
        """One nesting of contiguous arrays, with a row for each record. They may keep `data`."""
        columns = self.columns(np.frombuffer(data, self.dtype))
        return self.build([np.ascontiguousarray(column) for column in columns])

    def decode(self, data: Buffer) -> list[Any]:
        """One value a row. They own their memory."""
        columns: list[Any] = self.columns(np.frombuffer(bytearray(data), self.dtype))
        if self.has_text:
            columns = [decode_texts(c) if f.is_text else c for f, c in zip(self.fields, columns)]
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
        if self.form != "array" or self.fields[0].runs_as_float16 or self.has_text:
            return lambda state: self.encode([state])
        dtype, shape, array = np.dtype(self.fields[0].dtype), self.fields[0].shape, np.ndarray

        def encode(state: Any) -> bytes:
            if type(state) is array and state.dtype == dtype and state.shape == shape:
                return state.tobytes()
            return self.encode([state])

        return encode

    def decoder_of_one(self) -> Callable[[bytearray], Any]:
        """Like `decode` for one row. The result may keep the bytes that it is given."""
        if self.form != "array":
            return lambda data: self.decode(data)[0]
        dtype, shape, array = np.dtype(self.fields[0].dtype), self.fields[0].shape, np.ndarray
        if shape:
            return lambda data: array(shape, dtype, data)
        return lambda data: array(1, dtype, data)[0]

    @cached_property
    def _is_dense(self) -> bool:
        return self.nbytes == self.data_bytes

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
