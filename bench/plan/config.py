"""Read `--config`: a YAML map of settings, with paths relative to the file."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from bench.errors import BadInput
from bench.plan import model_args, shipped, yaml_file
from bench.plan.settings import SETTINGS, Setting, Tag, lookup
from bench.plan.values import file_of, split_devices


@dataclass(frozen=True)
class Config:
    values: dict[str, list[Any]]  # in a sweep, None is the default
    warnings: list[str]


def read_config(name: str) -> Config:
    path = shipped.locate(name, shipped.SCENARIOS)
    chosen: dict[str, list[Any]] = {}
    warnings = []
    for key, node in yaml_file.load_map(path).items():
        where = yaml_file.where(node, path)
        setting = lookup(key, where)
        if setting.name in chosen:
            raise BadInput(f"{where}the key {setting.name} is repeated")
        if setting.name == "config":
            raise BadInput(f"{where}a config cannot name another")
        warning = None
        if isinstance(node, yaml.ScalarNode) and setting.sweeps:
            warning = setting.comma_warning(node.value)
        try:
            chosen[setting.name] = [
                None
                if text is None
                else with_path_in(path.parent, setting.name, setting.read(text, where))
                for text in _texts(setting, node, path)
            ]
        except BadInput as error:
            raise BadInput(f"{error}. {warning}" if warning else error) from None
        if warning:
            warnings.append(f"{where}{warning}, and a sweep [{node.value.replace(',', ', ')}]")
    # A key that is only null is as good as absent.
    return Config({key: each for key, each in chosen.items() if each != [None]}, warnings)


def _texts(setting: Setting, node: yaml.Node, path: Path) -> list[str | None]:
    """The text of each value of a setting, or None for YAML's null."""
    if setting.name == "model_args" and isinstance(node, yaml.MappingNode):
        return [json.dumps(model_args.from_yaml(node, path))]
    if setting.sweeps and isinstance(node, yaml.SequenceNode):
        return [_unless_null(yaml_file.text(item, path), item) for item in node.value] or [""]
    text = yaml_file.text(node, path)
    return [_unless_null(part, node) for part in (text.split(",") if setting.sweeps else [text])]


def _unless_null(text: str, node: yaml.Node) -> str | None:
    is_plain = isinstance(node, yaml.ScalarNode) and node.style is None
    return None if is_plain and text.strip() in ("null", "Null", "NULL", "~") else text


def with_path_in(folder: Path, name: str, value: Any) -> Any:
    """A setting's value, with any relative path in it taken from that folder."""
    tags = SETTINGS[name].tags
    if Tag.PATH in tags or (Tag.CODE in tags and file_of(value)):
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
