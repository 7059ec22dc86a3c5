"""Typed values to JSON and back. msgspec checks the types.

The text itself is left to the standard library, which keeps file names that are not valid UTF-8.
"""

import json
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from bench.errors import Damaged

T = TypeVar("T")
JsonObject = dict[str, Any]


def to_json(value: object) -> Any:
    """The value as dicts, lists and scalars."""
    return msgspec.to_builtins(value, enc_hook=lambda number: number.item())  # NumPy's scalars


def encode(value: object, indent: int | None = None) -> str:
    return json.dumps(to_json(value), indent=indent, allow_nan=False)


def parse(data: bytes, path: Path) -> JsonObject:
    """The JSON object that the file at `path` holds as `data`."""
    try:
        content = json.loads(data)
        json.dumps(content, allow_nan=False)
    except ValueError as error:
        raise Damaged(path, error) from None
    except RecursionError:
        raise Damaged(path, "it nests too deeply") from None
    return convert(content, JsonObject, path)


def convert(content: object, kind: type[T], path: Path) -> T:
    """Check parsed JSON from the file at `path` against a type, and build that type."""
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise Damaged(path, error) from None
