"""The random number generators that a model may draw on: the global ones, and its own."""

import pickle
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.devices.reachable import reachable

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)


class Generators:
    """Make it after the model's first call, which may create a generator or start CUDA."""

    def __init__(self, model: object = None) -> None:
        shared = [torch.default_generator, *torch.cuda.default_generators, np.random, random]
        own = [each for each in reachable(model, _KINDS) if type(each) is not random.SystemRandom]
        self._all: list[Any] = [*shared, *own]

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

    def drawn_by(self, call: Callable[[], object]) -> list[Any]:
        before = self.positions()
        call()
        return [each for each, old, new in zip(self._all, before, self.positions()) if old != new]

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
