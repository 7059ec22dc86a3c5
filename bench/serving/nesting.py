"""Take nested dicts and tuples apart into their arrays, and find one array again by its path."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optree

KeyPath = tuple[Any, ...]  # the keys and indexes that lead to an array; empty for a lone one
Tree = optree.PyTreeSpec  # the nesting alone; `unflatten` puts arrays back into it
_NAMESPACE = "actorbench"


def flatten_state(state: Any) -> tuple[dict[KeyPath, Any], Tree]:
    """A list is one array, and so is a tuple of plain numbers."""
    return _flatten(state, lambda value: isinstance(value, tuple) and _holds_arrays(value))


def flatten_output(output: Any) -> tuple[dict[KeyPath, Any], Tree]:
    """A list counts as a tuple."""
    return _flatten(output, lambda value: isinstance(value, tuple | list))


def pick(nested: Any, path: KeyPath) -> Any:
    for key in path:
        nested = nested[key]
    return nested


def dotted(path: KeyPath) -> str:
    return ".".join(str(key) for key in path)


def named(whole: str, path: KeyPath) -> str:
    """For messages, as in "the output 'value'"."""
    if not path:
        return whole
    return f"{whole} {path[0] if len(path) == 1 else dotted(path)!r}"


def _flatten(nested: Any, is_tuple: Callable[[Any], bool]) -> tuple[dict[KeyPath, Any], Tree]:
    """None holds no array, and keeps its place in the tree."""

    # The tree travels to processes that may not know a library's own containers.
    def plain(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: plain(item) for key, item in value.items()}
        if is_tuple(value):
            return tuple(plain(item) for item in value)
        return value

    def is_leaf(value: Any) -> bool:
        return not (value is None or isinstance(value, dict) or is_tuple(value))

    with optree.dict_insertion_ordered(True, namespace=_NAMESPACE):
        paths, leaves, tree = optree.tree_flatten_with_path(
            plain(nested), is_leaf, namespace=_NAMESPACE
        )
    return dict(zip(paths, leaves)), tree


def _holds_arrays(items: tuple[Any, ...]) -> bool:
    return any(
        _holds_arrays(item)
        if isinstance(item, tuple)
        else not isinstance(item, int | float | list | np.generic)
        for item in items
    )
