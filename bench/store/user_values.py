"""Whatever a user passes to the recorder, as values that JSON can hold."""

import json
import math
from typing import Any

_LONGEST_TEXT, _MOST_ITEMS, _DEEPEST = 1000, 100, 4


def key_text(key: Any) -> str:
    """A key as text, which is the same after the wire has turned, say, a tuple into a list."""
    if type(key) is int and abs(key) < 2**64:  # the commonest, by a shorter way
        return str(key)
    value = plain(key, limited=False)
    return value if isinstance(value, str) else json.dumps(value)


def plain(value: Any, depth: int = 0, limited: bool = True) -> Any:
    """Any value as JSON of a bounded size."""
    most, longest = (_MOST_ITEMS, _LONGEST_TEXT) if limited else (None, None)
    try:
        if value is None or type(value) is bool:
            return value
        if type(value) is int:
            return value if -(2**63) <= value < 2**64 else str(value)
        if is_on_a_gpu(value):
            return f"<{type(value).__name__} on {value.device}>"
        if getattr(value, "shape", None) == ():
            value = value.item()
        if isinstance(value, int):
            return value if isinstance(value, bool) else plain(int(value))
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if isinstance(value, dict) and depth < _DEEPEST:
            return {_text(k): plain(v, depth + 1, limited) for k, v in list(value.items())[:most]}
        if isinstance(value, list | tuple) and depth < _DEEPEST:
            return [plain(item, depth + 1, limited) for item in value[:most]]
        return _text(value)[:longest]
    except Exception:  # the user's own __str__
        return f"<{type(value).__name__}>"


def is_on_a_gpu(value: Any) -> bool:
    """Reading such a tensor would make the user's thread wait for the device."""
    return getattr(value, "is_cpu", None) is False


def _text(value: object) -> str:
    """Valid Unicode, in a `str` and no subclass of it, which a user's `__str__` may return."""
    return str.encode(str(value), errors="backslashreplace").decode()
