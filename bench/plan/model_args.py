"""`model_args`: how YAML is read as a user's own arguments, and which of them name files."""

import contextlib
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml

from bench.plan import yaml_file
from bench.plan.settings import ModelArgs
from bench.plan.values import NOT_FINITE

_SPECIAL = {".inf": math.inf, "+.inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}


def from_yaml(node: yaml.Node, path: Path) -> Any:
    """Numbers, booleans and null unless quoted, otherwise text. Files are beside `path`."""
    if isinstance(node, yaml.MappingNode):
        return {key: from_yaml(each, path) for key, each in yaml_file.entries(node, path).items()}
    if isinstance(node, yaml.SequenceNode):
        return [from_yaml(item, path) for item in node.value]
    text = yaml_file.text(node, path)
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        if node.tag == yaml_file.NULL:
            return None
        if text.lower() in ("true", "yes", "on", "false", "no", "off"):
            return text.lower() in ("true", "yes", "on")
        if text.lower() in _SPECIAL:
            return _SPECIAL[text.lower()]
        if re.fullmatch(r"[-+]?0x[0-9a-fA-F]+", text):
            return int(text, 16)
        if re.match(r"[-+]?\.?[0-9]", text):
            for kind in (int, float):
                with contextlib.suppress(ValueError):
                    return kind(text)
    return with_paths_in(path.parent, text)


def with_paths_in(folder: Path, arguments: Any) -> Any:
    """Text is a path if it has a `.` or a `/`, and names something in that folder."""

    def absolute(value: Any) -> Any:
        is_path = isinstance(value, str) and value != "." and ("." in value or "/" in value)
        if is_path and os.path.exists(folder / value):
            return os.path.normpath(folder / value)
        return value

    return _each(arguments, absolute)


def texts_of(arguments: ModelArgs | None) -> list[str]:
    """Every string in the arguments. Any of them may name a file."""
    found: list[Any] = []
    _each(arguments, found.append)
    return [value for value in found if isinstance(value, str)]


def for_the_call(arguments: ModelArgs | None) -> ModelArgs:
    """The keyword arguments, with infinities and NaN restored from their JSON form."""

    def restored(value: Any) -> Any:
        return float(value[NOT_FINITE]) if isinstance(value, dict) else value

    return dict(_each(arguments or {}, restored))


def _each(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict) and value.keys() != {NOT_FINITE}:
        return {key: _each(each, change) for key, each in value.items()}
    if isinstance(value, list):
        return [_each(each, change) for each in value]
    return change(value)
