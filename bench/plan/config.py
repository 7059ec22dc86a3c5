"""Read `--config`: a YAML map of settings, with paths relative to the file."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml

from bench.errors import BadInput
from bench.plan import shipped, yaml_file
from bench.plan.settings import Setting, lookup
from bench.plan.values import file_of, split_devices


def read_config(name: str) -> dict[str, list[Any]]:
    path = shipped.locate(name, shipped.SCENARIOS)
    chosen: dict[str, list[Any]] = {}
    for key, node in yaml_file.load_map(path).items():
        where = yaml_file.where(node, path)
        setting = lookup(key, where)
        if setting.name in chosen:
            raise BadInput(f"{where}the key {setting.name} is repeated")
        if setting.name == "config":
            raise BadInput(f"{where}a config cannot name another")
        chosen[setting.name] = [
            _beside(path.parent, setting.name, setting.read(text, where))
            for text in _texts(setting, node, path)
        ]
    return chosen


def _texts(setting: Setting, node: yaml.Node, path: Path) -> list[str]:
    if setting.name == "model_args" and isinstance(node, yaml.MappingNode):
        return [json.dumps(_typed(node, path))]
    if not setting.sweeps:
        return [yaml_file.text(node, path)]
    if isinstance(node, yaml.SequenceNode):
        return [yaml_file.text(item, path) for item in node.value] or [""]
    return yaml_file.text(node, path).split(",")


def _typed(node: yaml.Node, path: Path) -> Any:
    """A model argument: numbers, booleans and null unless quoted, otherwise text."""
    if isinstance(node, yaml.MappingNode):
        return {key: _typed(value, path) for key, value in yaml_file.entries(node, path).items()}
    if isinstance(node, yaml.SequenceNode):
        return [_typed(item, path) for item in node.value]
    text = yaml_file.text(node, path)
    if isinstance(node, yaml.ScalarNode) and node.style is None:
        if node.tag == yaml_file.NULL:
            return None
        if text.lower() in ("true", "yes", "on", "false", "no", "off"):
            return text.lower() in ("true", "yes", "on")
        if re.match(r"[-+]?\.?[0-9]", text):
            for kind in (int, float):
                with contextlib.suppress(ValueError):
                    return kind(text)
    is_file = ("." in text or "/" in text) and os.path.exists(path.parent / text)
    return _join(path.parent, text) if is_file else text


def _beside(folder: Path, name: str, value: Any) -> Any:
    if name in ("run_dir", "output_file_path", "think_from"):
        return _join(folder, value)
    if name in ("model", "worker", "env") and file_of(value):
        return _join(folder, value)
    if name == "device":
        return "+".join(_device_beside(folder, part) for part in split_devices(value))
    return value


def _device_beside(folder: Path, device: str) -> str:
    file = device.removeprefix("sim:")
    is_shipped = file in shipped.names(shipped.DEVICES) and not (folder / file).is_file()
    return device if file == device or is_shipped else "sim:" + _join(folder, file)


def _join(folder: Path, relative: str) -> str:
    return os.path.normpath(folder / os.path.expanduser(relative))
