"""The random number generators that a model may draw on: the global ones, and its own."""

import gc
import pickle
import random
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "jax", "jaxlib"}
_MOST_OBJECTS = 200_000  # the nearest come first, so a replay buffer hides no generator


class Generators:
    """Make it after the model's first call, which may create a generator or start CUDA."""

    def __init__(self, model: object = None) -> None:
        shared = [torch.default_generator, *torch.cuda.default_generators, np.random, random]
        self._all: list[Any] = [*shared, *_own_generators(model)]

    def seed(self, seed: int | None) -> None:
        """Each gets a stream of its own. With None, those differ in every process."""
        numbers = np.random.SeedSequence(seed).generate_state(len(self._all)).tolist()
        for generator, number in zip(self._all, numbers):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(number)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(number).state
            else:
                generator.seed(number)

    def positions(self) -> list[bytes]:
        """They change whenever a number is drawn."""
        return [_position(generator) for generator in self._all]


def _position(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_numpy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_numpy else generator.getstate())


def _own_generators(model: object) -> Iterator[Any]:
    """Those in its attributes and closures, and in the global variables that its code names."""
    seen, waiting = {id(model): model}, deque([model])
    while waiting:
        item = waiting.popleft()
        kind = type(item)  # isinstance would ask a lazy proxy for its class
        if not issubclass(kind, _KINDS):
            for other in _referents(item) if len(seen) < _MOST_OBJECTS else ():
                if id(other) not in seen and type(other) not in (int, float, str):
                    seen[id(other)] = other
                    waiting.append(other)
        elif kind is not random.SystemRandom:
            yield item


def _referents(item: Any) -> Iterable[object]:
    if type(item) is FunctionType:
        names = set() if _is_a_library_s(item.__module__) else _names_in(item.__code__)
        named = [value for name, value in list(item.__globals__.items()) if name in names]
        modules = [m for m in named if type(m) is ModuleType and not _is_a_library_s(m.__name__)]
        named += [value for m in modules for name, value in list(vars(m).items()) if name in names]
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    if issubclass(type(item), ModuleType):
        return ()
    if issubclass(type(item), type) and _is_a_library_s(item.__module__):
        return ()
    return gc.get_referents(item)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_a_library_s(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
