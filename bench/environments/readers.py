"""Read one of a model's inputs from an observation. Readers are plain data, so clients get them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.wire.casting import cast, to_array
from bench.wire.nesting import KeyPath, named, pick

OBSERVATION = "the observation"  # its name in messages
Read = Callable[[Any], np.ndarray]  # from an observation to one array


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
class Joined:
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
