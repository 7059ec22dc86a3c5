"""openpi's messages: msgpack maps, in which an array is a map of bytes, dtype and shape. No I/O.

Both ends use this. Whatever cannot be decoded raises `BadInput`.
"""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgpack
import msgspec
import numpy as np

from bench.errors import BadInput, in_one_line
from bench.wire.layout import Buffer
from bench.wire.names import Name

STATE, REPLY = "state", "actions"  # the keys of a bare array
SERVER_MS = ("server_timing", "infer_ms")
_DTYPE = re.compile(r"[<>|=]?(f[248]|[iu][1248]|b1|U[1-9]\d{0,5})")
_DEEPEST, _MOST_VALUES = 16, 10_000
_MOST_ITEMS, _ITEMS_FOR_A_CONTAINER = 2_000_000, 10  # in all maps and lists; a byte can make one


def encode(values: Mapping[Name, Any]) -> bytes:
    nested: dict[str, Any] = {}
    for (*parents, key), value in values.items():
        inner = nested
        for parent in parents:
            inner = inner.setdefault(parent, {})
        inner[key] = _packed(value) if isinstance(value, np.ndarray | np.generic) else value
    return msgspec.msgpack.encode(nested)


def decode(data: Buffer) -> dict[Name, Any]:
    """Every value by its keys. A list of numbers is an array; a bare array has the name ()."""
    try:
        values = {}
        for name, value in _flattened(_unpacked_within_bounds(data), ()):
            values[name] = value
            if len(values) > _MOST_VALUES:
                raise ValueError(f"it has more than {_MOST_VALUES:,} values")
        return values
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise BadInput(f"the message is not openpi's msgpack ({in_one_line(error)})") from None


def error_in(reply: Mapping[Name, Any]) -> str | None:
    """The text of an error that came as a binary frame, as vLLM-Omni sends them."""
    texts = {name: value for name, value in reply.items() if isinstance(value, str) and value}
    kinds = [texts.pop((key,), None) for key in ("type", "status")]
    if "error" not in kinds and all(name[:1] != ("error",) for name in texts):
        return None
    return "; ".join(texts.values()) or "an error without a text"


def _unpacked_within_bounds(data: Buffer) -> Any:
    room = _MOST_ITEMS

    def counted(container: Any) -> Any:
        nonlocal room
        room -= len(container) + _ITEMS_FOR_A_CONTAINER
        if room < 0:
            raise ValueError("it has too many maps, lists and items; send arrays")
        return container

    limits = {"max_array_len": _MOST_ITEMS // 10, "max_map_len": _MOST_VALUES}
    return msgpack.unpackb(
        data, strict_map_key=False, list_hook=counted, object_hook=counted, **limits
    )


def _packed(value: np.ndarray | np.generic) -> dict[bytes, Any]:
    if isinstance(value, np.generic):
        return {b"__npgeneric__": True, b"data": value.item(), b"dtype": value.dtype.str}
    data = np.ascontiguousarray(value).reshape(-1).view(np.uint8).data
    return {b"__ndarray__": True, b"data": data, b"dtype": value.dtype.str, b"shape": value.shape}


def _flattened(value: Any, name: Name) -> Iterator[tuple[Name, Any]]:
    if len(name) > _DEEPEST:
        raise ValueError(f"it is nested more than {_DEEPEST} deep")
    if isinstance(value, dict) and (b"__ndarray__" in value or b"__npgeneric__" in value):
        yield name, _unpacked(value)
    elif isinstance(value, list) and _holds_only_numbers(value):
        yield name, np.array(value)
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(item, (*name, str(key)))
    else:
        yield name, value


def _holds_only_numbers(items: list[Any]) -> bool:
    return all(
        _holds_only_numbers(item) if isinstance(item, list) else isinstance(item, int | float)
        for item in items
    )


def _unpacked(packed: dict[bytes, Any]) -> np.ndarray:
    if not _DTYPE.fullmatch(packed[b"dtype"]):
        raise ValueError(f"the dtype {packed[b'dtype'][:20]!r} is no number, boolean or text")
    dtype, data = np.dtype(packed[b"dtype"]), packed[b"data"]
    if b"__npgeneric__" in packed:
        with np.errstate(over="ignore"):
            return np.array(msgspec.convert(data, bool | int | float | str), dtype)
    shape = msgspec.convert(packed[b"shape"], tuple[int, ...])
    if len(shape) > _DEEPEST or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data):,} bytes are no array of {dtype}{list(shape[:_DEEPEST])}")
    return np.frombuffer(data, dtype).reshape(shape)
