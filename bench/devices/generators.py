"""Find what a model can reach, above all the random number generators that it may draw on."""

import gc
import os
import pickle
import random
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_WATCHED_CALLS, _WATCHING_S = 256, 1
_REMEDY = "Draw with torch on the state's device, as in torch.rand(len(x), device=x.device)"
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "jax", "jaxlib"}
_MOST_OBJECTS = 200_000  # the nearest come first, so a replay buffer hides nothing that matters


class Generators:
    """Create this after the model's first call, which may create a generator or start CUDA."""

    def __init__(self, model: object) -> None:
        shared = [torch.default_generator, *torch.cuda.default_generators, np.random, random]
        own = [each for each in reachable(model, _KINDS) if type(each) is not random.SystemRandom]
        self._all: list[Any] = [*shared, *own]

    def seed(self, seed: int | None) -> None:
        """Give each generator its own stream. With None, the streams differ in every process."""
        numbers = np.random.SeedSequence(seed).generate_state(len(self._all)).tolist()
        for generator, number in zip(self._all, numbers):
            if isinstance(generator, torch.Generator):
                generator.manual_seed(number)
            elif isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(number).state
            else:
                generator.seed(number)

    def drawn_by(self, work: Callable[[], object]) -> list[Any]:
        """Also finds Python's and NumPy's generators that `work` makes without a seed."""
        before, profiler, unknown = self.positions(), sys.getprofile(), set()

        def note(frame: object, event: str, function: Any) -> None:
            owner = getattr(function, "__self__", None) if event == "c_call" else None
            if function is os.urandom or isinstance(owner, random.Random):
                unknown.add(function)

        sys.setprofile(note)
        try:
            work()
        finally:
            sys.setprofile(profiler)
        pairs = zip(self._all, before, self.positions())
        return [*unknown, *(each for each, old, new in pairs if old != new)]

    def draws_on_the_host(self, work: Callable[[], object]) -> bool:
        return not all(map(_is_on_a_gpu, self.drawn_by(work)))

    def positions(self) -> list[bytes]:
        """The state of each generator, which changes whenever a number is drawn."""
        return [_position(generator) for generator in self._all]


def _position(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    is_numpy = hasattr(generator, "get_state")
    return pickle.dumps(generator.get_state(legacy=False) if is_numpy else generator.getstate())


def _call_repeatedly(call: Callable[[], object]) -> None:
    """A model may draw only now and then, as one does whose exploration lasts several steps."""
    until_s = time.monotonic() + _WATCHING_S
    for _ in range(_WATCHED_CALLS):
        call()
        if time.monotonic() > until_s:
            return


def refuse_draws_on_the_host(
    call: Callable[[], object], generators: Generators, has_graphs: bool, is_exported: bool
) -> None:
    """Refuse a model whose random numbers would be frozen. `call` makes one plain call of it.

    A CUDA graph replays only the GPU's work, and an exported program only torch's operators. Any
    other draw is made once, so the model would always explore at some batch sizes, never at others.
    """
    call()  # a first call may compile, and draw names for temporary files
    drawn = generators.drawn_by(lambda: _call_repeatedly(call))
    if has_graphs and not all(map(_is_on_a_gpu, drawn)):
        raise BadInput(
            "the model draws random numbers on the CPU, and with --cuda_graphs True each CUDA "
            f"graph would repeat one draw for ever. {_REMEDY}, or use --cuda_graphs False"
        )
    if is_exported and not all(isinstance(each, torch.Generator) for each in drawn):
        raise BadInput(
            "the model draws random numbers outside torch, and --compile aot would repeat one draw "
            f"for ever. {_REMEDY}, or use --compile inductor"
        )


def _is_on_a_gpu(generator: Any) -> bool:
    return isinstance(generator, torch.Generator) and generator.device.type == "cuda"


def reachable(model: object, kinds: tuple[type, ...]) -> Iterator[Any]:
    """Instances of `kinds` in a model's attributes, closures and the globals its code names."""
    seen, waiting = {id(model): model}, deque([model])
    while waiting:
        item = waiting.popleft()
        if issubclass(type(item), kinds):  # isinstance would ask a lazy proxy for its class
            yield item
            continue
        for other in _referents(item) if len(seen) < _MOST_OBJECTS else ():
            if id(other) not in seen and type(other) not in (int, float, str):
                seen[id(other)] = other
                waiting.append(other)


def _referents(item: Any) -> Iterable[object]:
    if type(item) is FunctionType:
        names = set() if _is_library(item.__module__) else _names_in(item.__code__)
        named = [value for name, value in list(item.__globals__.items()) if name in names]
        modules = [m for m in named if type(m) is ModuleType and not _is_library(m.__name__)]
        named += [value for m in modules for name, value in list(vars(m).items()) if name in names]
        return [item.__closure__, item.__defaults__, item.__kwdefaults__, *named]
    if issubclass(type(item), ModuleType):
        return ()
    if issubclass(type(item), type) and _is_library(item.__module__):
        return ()
    return gc.get_referents(item)


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES
