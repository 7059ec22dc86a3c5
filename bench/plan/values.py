"""Parsers from a setting's text to its value. Each raises ValueError with what it expects."""

import json
import math
import os
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from bench.errors import BadInput
from bench.plan import limits

TRUE = ("yes", "true", "t", "y", "on", "1")
FALSE = ("no", "false", "f", "n", "off", "0")
_REAL_DEVICE = r"auto|cpu|cuda(:(0|[1-9][0-9]{0,2}))?"
BUILT_IN_MODELS = ("mlp", "tower", "noop")
MODEL_FILES = (".zip", ".pt2", ".pt", ".pth", ".onnx")
DEFAULT = "default"  # as one value of a sweep
NOT_FINITE = "$float"  # JSON has no infinity, so that is saved as {"$float": "Infinity"}


def boolean(text: str) -> bool:
    if text.lower() not in TRUE + FALSE:
        raise ValueError(f"expected one of {'/'.join(TRUE)} or {'/'.join(FALSE)}")
    return text.lower() in TRUE


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def whole(low: int, high: int, why: str = "") -> Callable[[str], int]:
    def parse(text: str) -> int:
        value = _float(text)
        if not (low <= value <= high and value.is_integer()):
            raise ValueError(f"expected a whole number from {low:,} to {high:,}{why}")
        return int(value)

    return parse


def number(low: float, high: float) -> Callable[[str], float]:
    def parse(text: str) -> float:
        value = _float(text)
        if not low <= value <= high:
            raise ValueError(f"expected a finite number from {low:g} to {high:,.0f}")
        return value

    return parse


def number_or_auto(low: float, high: float) -> Callable[[str], float | str]:
    def parse(text: str) -> float | str:
        try:
            return "auto" if text.lower() == "auto" else number(low, high)(text)
        except ValueError as error:
            raise ValueError(f"{error}, or auto") from None

    return parse


def choice(*names: str, unlisted: str | None = None) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in (*names, unlisted):
            raise ValueError(f"expected one of {', '.join(names)}")
        return text.lower()

    return parse


def plain(text: str) -> str:
    if "\0" in text:
        raise ValueError("expected text without a NUL character")
    return text


def shape(text: str) -> str:
    parts = text.split("-")
    if len(parts) > 16 or not all(re.fullmatch(r"0*[1-9][0-9]{0,9}", part) for part in parts):
        raise ValueError("expected up to 16 positive sizes joined by '-', such as 10-20-10")
    return "-".join(str(int(part)) for part in parts)


def reference(text: str) -> str:
    source, _, name = plain(text).rpartition(":")
    is_module = all(part.isidentifier() for part in source.split("."))
    if not (name.isidentifier() and (source.endswith(".py") or is_module)):
        raise ValueError("expected FILE.py:NAME or MODULE:NAME")
    return text


def model(text: str) -> str:
    if text.lower() in BUILT_IN_MODELS:
        return text.lower()
    if is_model_file(text):
        return plain(text)
    try:
        return reference(text)
    except ValueError:
        raise ValueError(
            "expected mlp, tower, noop, FILE.py:NAME, MODULE:NAME or a file that ends in "
            + ", ".join(MODEL_FILES)
        ) from None


def method(text: str) -> str:
    if not text.isidentifier():
        raise ValueError("expected the name of a method, such as get_action_and_value")
    return text


def is_model_file(text: str) -> bool:
    return text.lower().endswith(MODEL_FILES)


def file_of(text: str | None) -> str | None:
    """The file that a model, a worker or an environment is in, if it names one."""
    if text and is_model_file(text):
        return text
    source = (text or "").rpartition(":")[0]
    return source if source.endswith(".py") else None


def split_devices(text: str) -> list[str]:
    """Split at each '+' that starts a device, so that a file's name may hold one."""
    return re.split(r"\+(?=auto|cpu|cuda|sim:)", text, flags=re.IGNORECASE)


def device(text: str) -> str:
    parts = []
    for part in split_devices(plain(text)):
        if part.lower().startswith("sim:") and part[4:]:
            parts.append("sim:" + part[4:])
        elif re.fullmatch(_REAL_DEVICE, part.lower()):
            parts.append(part.lower())
        else:
            raise ValueError("expected auto, cpu, cuda, cuda:N or sim:FILE, or several joined by +")
    return "+".join(parts)


def real_device(text: str) -> str:
    if not re.fullmatch(_REAL_DEVICE, text.lower()):
        raise ValueError("expected auto, cpu, cuda or cuda:N")
    return text.lower()


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text, parse_constant=lambda name: {NOT_FINITE: name})
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"expected JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError('expected a JSON object, such as {"checkpoint": "best.pt"}')
    return value


def sizes(text: str) -> list[int]:
    parse = whole(1, limits.SLOTS * 16)
    return sorted({parse(part.strip()) for part in text.split(",")})


def share(text: str) -> float:
    """`10%` or `0.1`."""
    value = _float(text[:-1]) / 100 if text.endswith("%") else _float(text)
    if not 0 <= value < 1:
        raise ValueError("expected a share below 100%, such as 10% or 0.1")
    return value


def _as_json(value: object) -> object:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise BadInput(f"model_args travel as JSON, which cannot hold a {type(value).__name__}")


def to_text(value: object) -> str:
    """The text that parses back to `value`. None is a setting that was left to its default."""
    if value is None:
        return DEFAULT
    if isinstance(value, dict):
        return json.dumps(value, default=_as_json)
    if isinstance(value, list | tuple | range):
        return ",".join(to_text(item) for item in value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)
