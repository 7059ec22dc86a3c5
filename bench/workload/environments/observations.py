"""The forms in which an environment's observation can reach a model, and which one fits it."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.serving.layout import Field, Layout
from bench.serving.nesting import KeyPath, dotted, pick

Read = Callable[[Any], np.ndarray]  # from an observation to one array
_MOST_COLOURS = 4


class Observations:
    """Made from a space and its first observation, which gives the examples their values."""

    def __init__(self, space: Any, first: Any, env_name: str) -> None:
        self._space, self._first, self._env_name = space, first, env_name
        parts = dict(_parts(space, ()))
        self._spaces = {path: part for path, part in parts.items() if _is_numeric(part, path)}
        if not self._spaces:
            raise BadInput(f"--env {env_name} has no numbers in its observations, {space}")
        self.left_out = [dotted(path) for path in parts if path not in self._spaces]
        self._readers: dict[KeyPath, Read] = {
            path: _reader(path, part) for path, part in self._spaces.items()
        }
        try:
            self._as_declared = self._example(space, first, ())
        except (LookupError, TypeError, ValueError):
            raise BadInput(
                f"--env {env_name}: its first observation does not fit its space, {space}"
            ) from None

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
        frames = self._frames() if wants_frames else []
        return frames[0](self._first) if frames else self._flattened(self._first)

    def sources(self, state: Layout) -> dict[int, Read]:
        """For each field of the state that the observation fills, how to read it from there.

        The observation is the whole state, or those of its inputs that have the same names, or
        else its first input.
        """
        first_input = state.fields[0].path[:1]
        forms: list[dict[KeyPath, Read]] = [self._readers, {(): self._flattened}]
        forms += [{(): read} for read in self._frames()]
        for readers in forms:
            for prefix in ((), first_input):
                found = self._match(state, {prefix + path: read for path, read in readers.items()})
                due = [i for i, field in enumerate(state.fields) if field.path[:1] == first_input]
                if found.keys() >= set(due):
                    return found
        raise BadInput(
            f"--env {self._env_name} observes {Layout.of(self._as_declared).describe()}, but the "
            f"model takes {state.describe()}; give --env FILE.py:NAME, a function that wraps the "
            "environment as it was in training"
        )

    def _match(self, state: Layout, readers: dict[KeyPath, Read]) -> dict[int, Read]:
        """Empty if a field of the same name has another shape."""
        found = {}
        for index, field in enumerate(state.fields):
            if read := readers.get(field.path):
                if not (fitted := _fitted(read, read(self._first).shape, field)):
                    return {}
                found[index] = fitted
        return found

    def _frames(self) -> list[Read]:
        return [read for read in self._readers.values() if read(self._first).ndim == 3]

    def _flattened(self, observation: Any) -> np.ndarray:
        """As gymnasium's FlattenObservation has it, with each choice one-hot."""
        from gymnasium.spaces import flatten

        parts: list[Any] = [
            flatten(space, pick(observation, path)) for path, space in self._spaces.items()
        ]
        return np.concatenate(parts)

    def _example(self, space: Any, value: Any, path: KeyPath) -> Any:
        """None for what is left out."""
        from gymnasium import spaces

        if isinstance(space, spaces.Dict):
            keys = dict.fromkeys([*(key for key in value if key in space.spaces), *space.spaces])
            items = {key: self._example(space[key], value[key], (*path, key)) for key in keys}
            return {key: item for key, item in items.items() if item is not None}
        if isinstance(space, spaces.Tuple):
            return tuple(self._example(part, value[i], (*path, i)) for i, part in enumerate(space))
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


def _reader(path: KeyPath, space: Any) -> Read:
    from gymnasium import spaces

    if space.shape is None:
        return lambda observation: np.asarray(spaces.flatten(space, pick(observation, path)))
    if not path:
        return partial(np.asarray, dtype=space.dtype)
    return lambda observation: np.asarray(pick(observation, path), space.dtype)


def _fitted(read: Read, shape: tuple[int, ...], field: Field) -> Read | None:
    """Frames may have their channels moved first, and dimensions of size 1 may come and go."""
    if shape == field.shape:
        return read
    if [size for size in shape if size != 1] == [size for size in field.shape if size != 1]:
        return lambda observation: read(observation).reshape(field.shape)
    if len(shape) == 3 and (shape[2], shape[0], shape[1]) == field.shape:
        return lambda observation: read(observation).transpose(2, 0, 1)
    return None
