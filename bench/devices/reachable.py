"""Find the objects that a model can reach: in its attributes, closures and global variables."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "scipy", "jax", "jaxlib"}
_MOST_OBJECTS = 200_000  # the nearest come first, so a replay buffer hides nothing that matters


def reachable(model: object, kinds: tuple[type, ...]) -> Iterator[Any]:
    """The instances of `kinds`. Of global variables, only those count that its code names."""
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
