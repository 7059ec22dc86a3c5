"""Read a model's inputs from an observation, and find which form of it fits the model.

Readers are plain data, so that a server can send them to its clients.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.wire.casting import cast, to_array
from bench.wire.layout import Field, Layout
from bench.wire.nesting import KeyPath, named, pick

OBSERVATION = "the observation"  # its name in messages
Read = Callable[[Any], np.ndarray]  # from an observation to one array
_MOST_COLOURS = 4


@dataclass(frozen=True)
class Part:
    """One array of an observation, in the dtype that its space declares."""

    path: KeyPath
    dtype: np.dtype
    shape: tuple[int, ...]

    @cached_property
    def name(self) -> str:
        return named(OBSERVATION, self.path)

    def __call__(self, observation: Any) -> np.ndarray:
        array = to_array(pick(observation, self.path), self.name)
        if array.shape != self.shape:
            raise BadInput(
                f"{self.name} has shape {array.shape}, but the environment's has {self.shape}"
            )
        if self.dtype.kind == "f" and array.dtype.kind in "iu":
            array = array.astype(np.float64)  # a space of floats rounds them, as in training
        return cast(array, self.dtype, self.name)


@dataclass(frozen=True)
class OneHot:
    """A Discrete or MultiDiscrete part, as gymnasium flattens it."""

    part: Part
    starts: np.ndarray
    counts: np.ndarray

    def __call__(self, observation: Any) -> np.ndarray:
        given = self.part(observation)
        chosen = given.ravel().astype(np.int64) - self.starts
        if ((chosen < 0) | (chosen >= self.counts)).any():
            raise BadInput(f"{self.part.name} is {given}, which is outside its space")
        flags = np.zeros(self.counts.sum(), self.part.dtype)
        flags[self.counts.cumsum() - self.counts + chosen] = 1
        return flags


@dataclass(frozen=True)
class FlattenedBySpace:
    """A part that is no array, such as text, whose characters gymnasium numbers."""

    path: KeyPath
    space: Any

    def __call__(self, observation: Any) -> np.ndarray:
        from gymnasium.spaces import flatten

        try:
            return np.asarray(flatten(self.space, pick(observation, self.path)))
        except (LookupError, TypeError, ValueError):
            raise BadInput(f"{named(OBSERVATION, self.path)} is outside {self.space}") from None


@dataclass(frozen=True)
class Concatenated:
    """Several parts in one row."""

    parts: tuple[Read, ...]

    def __call__(self, observation: Any) -> np.ndarray:
        return np.concatenate([read(observation).ravel() for read in self.parts])


@dataclass(frozen=True)
class Reshaped:
    read: Read
    shape: tuple[int, ...]

    def __call__(self, observation: Any) -> np.ndarray:
        return self.read(observation).reshape(self.shape)


@dataclass(frozen=True)
class ChannelsFirst:
    read: Read

    def __call__(self, observation: Any) -> np.ndarray:
        return self.read(observation).transpose(2, 0, 1)


@dataclass(frozen=True)
class Sources:
    """How an observation fills a model's state."""

    readers: dict[int, Read]  # for each field that it fills
    prefix: KeyPath  # where in the state it goes
    left_out: list[KeyPath]  # its parts that the model does not get


class Observations:
    """Made from an environment and its first observation, which gives the examples their values."""

    def __init__(self, env: Any, first: Any, env_name: str) -> None:
        space = env.observation_space
        self._space, self._first, self._env_name = space, first, env_name
        self.has_masks = env.has_wrapper_attr("action_masks")
        self._parts = dict(_parts(space, ()))
        numeric = {path: part for path, part in self._parts.items() if _is_numeric(part, path)}
        if not numeric:
            raise BadInput(f"--env {env_name} has no numbers in its observations, {space}")
        try:
            self._readers = {path: _reader(path, part, first) for path, part in numeric.items()}
            self._as_declared = self._example(space, first, (), is_whole=False)
            self.example = self._example(space, first, (), is_whole=True)
        except (BadInput, LookupError, TypeError, ValueError) as error:
            cause = f": {error}" if isinstance(error, BadInput) else ""
            raise BadInput(
                f"--env {env_name}: its first observation does not fit its space, {space}{cause}"
            ) from None
        # As gymnasium's FlattenObservation has it, with each choice one-hot.
        flat = (_flat(self._readers[path], part) for path, part in numeric.items())
        self._flattened = Concatenated(tuple(flat))

    def for_own_model(self) -> list[Any]:
        """The example states to try on a model that brings none, in order."""
        from gymnasium import spaces

        if isinstance(self._space, spaces.Box | spaces.Dict | spaces.Discrete):
            return [self._as_declared]
        flat = self._flattened(self._first)
        return [flat, flat.astype(np.float32), self._as_declared]

    def for_built_in_model(self, wants_frames: bool) -> np.ndarray:
        from gymnasium import spaces

        if isinstance(self._space, spaces.Box):
            return self._readers[()](self._first)
        frames = [self._readers[path] for path in self._frames() if wants_frames]
        return frames[0](self._first) if frames else self._flattened(self._first)

    def sources(self, state: Layout) -> Sources:
        """The observation is the whole state, the inputs of the same names, or the first input."""
        first_input = state.fields[0].path[:1]
        required = {i for i, field in enumerate(state.fields) if field.path[:1] == first_input}
        # Each form has its readers, and the parts that it uses if those are not the matched ones.
        forms: list[tuple[dict[KeyPath, Read], list[KeyPath]]] = [(self._readers, [])]
        forms += [({(): self._flattened}, list(self._readers))]
        forms += [({(): self._readers[path]}, [path]) for path in self._frames()]
        for by_path, used in forms:
            for prefix in ((), first_input):
                found = self._match(state, {prefix + path: read for path, read in by_path.items()})
                if found.keys() >= required:
                    used = used or [state.fields[index].path[len(prefix) :] for index in found]
                    return Sources(found, prefix, [p for p in self._parts if p not in used])
        raise BadInput(
            f"--env {self._env_name} observes {Layout.of(self._as_declared).describe()}, but the "
            f"model takes {state.describe()}; give --env FILE.py:NAME, a function that wraps the "
            "environment as it was in training, or leave --env out"
        )

    def _match(self, state: Layout, by_path: dict[KeyPath, Read]) -> dict[int, Read]:
        """Empty if a field of the same name has another shape."""
        found = {}
        for index, field in enumerate(state.fields):
            if read := by_path.get(field.path):
                if not (fitted := _fitted(read, read(self._first).shape, field)):
                    return {}
                found[index] = fitted
        return found

    def _frames(self) -> list[KeyPath]:
        return [path for path, read in self._readers.items() if read(self._first).ndim == 3]

    def _example(self, space: Any, value: Any, path: KeyPath, is_whole: bool) -> Any:
        """An example of that space. Non-array parts are text with `is_whole`, else left out."""
        from gymnasium import spaces

        if isinstance(space, spaces.Dict):
            items = {
                key: self._example(space.spaces.get(key), value[key], (*path, key), is_whole)
                for key in dict.fromkeys([*value, *space.spaces])
            }
            return {key: item for key, item in items.items() if item is not None}
        if isinstance(space, spaces.Tuple):
            return tuple(
                self._example(part, value[i], (*path, i), is_whole) for i, part in enumerate(space)
            )
        if is_whole and not isinstance(self._readers.get(path), Part):
            return value if isinstance(value, str) else ""
        return self._readers[path](self._first) if path in self._readers else None


def has_channels_last(shape: tuple[int, ...]) -> bool:
    height, width, channels = shape
    return channels < min(height, width) and (channels <= _MOST_COLOURS or height == width)


def _parts(space: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        for key, part in space.spaces.items():
            yield from _parts(part, (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _parts(part, (*path, index))
    else:
        yield path, space


def _is_numeric(space: Any, path: KeyPath) -> bool:
    """Text counts only if it is the whole observation, whose characters are then numbered."""
    from gymnasium import spaces

    with contextlib.suppress(NotImplementedError):  # a space of the environment's own kind
        return bool(space.is_np_flattenable) and not (path and isinstance(space, spaces.Text))
    return False


def _reader(path: KeyPath, space: Any, first: Any) -> Read:
    if space.shape is None:
        return FlattenedBySpace(path, space)
    return Part(path, np.dtype(space.dtype), np.shape(pick(first, path)))


def _flat(read: Read, space: Any) -> Read:
    from gymnasium import spaces

    if not isinstance(read, Part) or isinstance(space, spaces.Box | spaces.MultiBinary):
        return read
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return FlattenedBySpace(read.path, space)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    starts, counts = (np.ravel(each).astype(np.int64) for each in (space.start, counts))
    return OneHot(read, starts, counts)


def _fitted(read: Read, shape: tuple[int, ...], field: Field) -> Read | None:
    """Frames may have their channels moved first, and dimensions of size 1 may come and go."""
    if shape == field.shape:
        return read
    if [size for size in shape if size != 1] == [size for size in field.shape if size != 1]:
        return Reshaped(read, field.shape)
    if len(shape) == 3 and (shape[2], shape[0], shape[1]) == field.shape:
        return ChannelsFirst(read)
    return None
