"""Read a batch's keys, without using up anything that the caller still needs."""

import copy
import itertools
import sys
from collections.abc import Iterable, Iterator, Sized
from typing import Any

from bench.store.user_values import is_on_a_gpu

_MOST_KEYS = 1_000_000  # an iterator may never end
# A copy of one of these runs on its own. A copy of `map` or `zip` shares its source.
_SOURCES: list[Iterable[Any]] = [[], (), range(0), set(), {}, {}.values(), reversed([])]
_COPYABLE = {type(iter(each)) for each in _SOURCES}


def read_keys(keys: Any, is_temporary: bool) -> tuple[object, ...] | None:
    """The keys, or None if reading them has side effects. A temporary has no other owner."""
    try:
        if is_on_a_gpu(keys):
            return None
        if hasattr(keys, "tolist"):  # far quicker than an array's items, one by one
            keys = keys.tolist()
        if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
            return (keys,)
        if type(keys) in _COPYABLE:
            keys = copy.copy(keys)
        elif (isinstance(keys, Iterator) or not isinstance(keys, Sized)) and not is_temporary:
            return None
        return tuple(itertools.islice(keys, _MOST_KEYS))
    except Exception:  # the user's own __iter__
        return None


def _references(argument: object) -> int:
    return sys.getrefcount(argument)


def _count_for_a_temporary() -> int:
    """0 if this Python counts the same for an object that the caller holds."""
    held = object()
    count = _references(object())
    return count if _references(held) > count else 0


# What `sys.getrefcount` gives for an argument such as the generator in `batch(r.id for r in rs)`.
REFERENCES_TO_A_TEMPORARY = _count_for_a_temporary()
