"""Take nested dicts and tuples apart into their arrays, and put them together again."""

import collections
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from bench.errors import BadInput

KeyPath = tuple[Any, ...]  # the keys and indexes that lead to an array; empty for a lone one


@dataclass(unsafe_hash=True, repr=False)
class TupleClass:
    """A named tuple's class, also for a process that has not imported it and should not have to."""

    module: str
    name: str
    fields: tuple[str, ...]

    def __post_init__(self) -> None:
        self.known: type | None = None  # the class in this process, once it is found

    def __reduce__(self) -> tuple[Any, ...]:
        return TupleClass, (self.module, self.name, self.fields)

    def __repr__(self) -> str:
        return f"{self.name}{self.fields}"

    def make(self, items: Iterable[Any]) -> Any:
        """Of the class itself if this process has it, and else of one with the same fields."""
        if self.known is None:
            found: Any = sys.modules.get(self.module)
            for part in self.name.split("."):
                found = getattr(found, part, None)
            is_same = getattr(found, "_fields", None) == self.fields
            self.known = found if is_same else _stand_in(self.name.split(".")[-1], self.fields)
        return self.known._make(items)  # type: ignore[union-attr]


@dataclass(frozen=True)
class Tree:
    """A nesting without its arrays. None holds no array, and keeps its place."""

    kind: Literal["array", "none", "dict", "tuple"]
    keys: tuple[Any, ...] = ()  # of a dict, or the indexes of a tuple
    children: tuple["Tree", ...] = ()
    tuple_class: TupleClass | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "keys", as_tuples(self.keys))

    def paths(self) -> list[KeyPath]:
        if self.kind == "array":
            return [()]
        pairs = zip(self.keys, self.children)
        return [(key, *path) for key, child in pairs for path in child.paths()]

    def by_name(self, path: KeyPath) -> KeyPath:
        """That path, with the names of named tuples' fields in place of their indexes."""
        if not path:
            return ()
        key = self.tuple_class.fields[path[0]] if self.tuple_class else path[0]
        return (key, *self.children[self.keys.index(path[0])].by_name(path[1:]))

    def flatten(self, nested: Any, whole: str, path: KeyPath = ()) -> list[Any]:
        """The arrays of `nested`. If it is nested otherwise, `BadInput` calls it `whole`."""
        if self.kind == "array":
            return [nested]
        if problem := self._misfit(nested, whole, path):
            raise BadInput(problem)
        arrays = []
        for key, child in zip(self.keys, self.children):
            if child.kind == "array":
                arrays.append(nested[key])
            else:
                arrays += child.flatten(nested[key], whole, (*path, key))
        return arrays

    def unflatten(self, arrays: Iterable[Any]) -> Any:
        return self._filled(iter(arrays))

    def _filled(self, arrays: Iterator[Any]) -> Any:
        if self.kind == "array":
            return next(arrays)
        items = [child._filled(arrays) for child in self.children]
        if self.kind == "dict":
            return dict(zip(self.keys, items))
        if self.tuple_class:
            return self.tuple_class.make(items)
        return tuple(items) if self.kind == "tuple" else None

    def _misfit(self, nested: Any, whole: str, path: KeyPath) -> str | None:
        """What is wrong with the outermost level of `nested`."""
        if self.kind == "none":
            due = "None" if nested is not None else ""
        elif self.kind == "dict" and isinstance(nested, Mapping):
            for key in self.keys:
                if key not in nested:
                    return f"{named(whole, (*path, key))} is missing; the keys are {self.keys}"
            keys = list(nested.keys())
            if len(keys) == len(self.keys):
                return None
            extra = next(key for key in keys if key not in self.keys)
            return f"{named(whole, (*path, extra))} is unknown; the keys are {self.keys}"
        elif self.kind == "dict":
            due = f"a dict of {list(self.keys)}"
        elif not (isinstance(nested, tuple | list) or len(getattr(nested, "shape", ()))):
            due = f"a tuple of {len(self.keys)}"
        elif len(nested) != len(self.keys):
            return f"{named(whole, path)} has {len(nested)} items, where {len(self.keys)} are due"
        else:
            own, fields = self.tuple_class, getattr(nested, "_fields", None)
            due = repr(own) if own and fields and fields != own.fields else ""
        return (
            f"{named(whole, path)} must be {due}, but is {type(nested).__name__}" if due else None
        )


def flatten_state(state: Any) -> tuple[dict[KeyPath, Any], Tree]:
    """A list is one array, and so is a tuple of plain numbers, unless it names them."""

    def is_tuple(value: Any) -> bool:
        return isinstance(value, tuple) and (hasattr(value, "_fields") or _holds_arrays(value))

    return _flatten(state, is_tuple)


def flatten_output(output: Any) -> tuple[dict[KeyPath, Any], Tree]:
    """A list counts as a tuple."""
    return _flatten(output, lambda value: isinstance(value, tuple | list))


def pick(nested: Any, path: KeyPath) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def is_plain(key: Any) -> bool:
    if isinstance(key, tuple):
        return all(map(is_plain, key))
    return isinstance(key, str | bytes | int | float | np.number | None)


def as_tuples(key: Any) -> Any:
    """A key that is a tuple comes back from JSON as a list."""
    return tuple(map(as_tuples, key)) if isinstance(key, list | tuple) else key


def dotted(path: KeyPath) -> str:
    return ".".join(str(key) for key in path)


def named(whole: str, path: KeyPath) -> str:
    """For messages, as in "the output 'value'" or "the state's item 0"."""
    if not path:
        return whole
    part = f"item {path[0]}" if len(path) == 1 and type(path[0]) is int else repr(dotted(path))
    return f"{whole} {part}" if whole.endswith("output") else f"{whole}'s {part}"


def _flatten(nested: Any, is_tuple: Callable[[Any], bool]) -> tuple[dict[KeyPath, Any], Tree]:
    def tree_of(value: Any) -> Tree:
        if isinstance(value, Mapping):
            return Tree("dict", tuple(value.keys()), tuple(map(tree_of, value.values())))
        if is_tuple(value):
            indexes = tuple(range(len(value)))
            return Tree("tuple", indexes, tuple(map(tree_of, value)), _class_of(value))
        return Tree("none" if value is None else "array")

    tree = tree_of(nested)
    return {path: pick(nested, path) for path in tree.paths()}, tree


def _class_of(items: Any) -> TupleClass | None:
    """Torch's own results, such as that of `max`, name their fields too, but are no namedtuple."""
    kind = type(items)
    fields = getattr(kind, "__match_args__", None)
    if not fields:
        return None
    described = TupleClass(kind.__module__, kind.__qualname__, fields)
    described.known = kind if hasattr(kind, "_make") else None
    return described


@functools.cache
def _stand_in(name: str, fields: tuple[str, ...]) -> type:
    def reduce(items: tuple[Any, ...]) -> tuple[Any, ...]:
        """Workers put replies on queues, and pickle cannot find a class that no module has."""
        return TupleClass("", name, fields).make, (tuple(items),)

    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__reduce__": reduce, "__slots__": ()})


def _holds_arrays(items: tuple[Any, ...]) -> bool:
    return any(
        _holds_arrays(item)
        if isinstance(item, tuple)
        else not isinstance(item, int | float | list | np.generic)
        for item in items
    )
