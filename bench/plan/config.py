"""Read and write `--config`: a YAML map of settings, with paths relative to the file."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from bench.errors import BadInput
from bench.plan import model_args, yaml_file
from bench.plan.settings import (
    ROBOTS,
    SETTINGS,
    LearnerSettings,
    Options,
    Point,
    ServerSettings,
    Setting,
    Tag,
    lookup,
    names_of,
)
from bench.plan.values import file_of, split_devices


@dataclass(frozen=True)
class Config:
    values: dict[str, list[Any]]  # in a sweep, None is the default
    warnings: list[str]


def read_config(name: str) -> Config:
    path = yaml_file.locate(name, yaml_file.SCENARIOS)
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
                else _with_path_in(path.parent, setting.name, setting.read(text, where))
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


def _with_path_in(folder: Path, name: str, value: Any) -> Any:
    """A setting's value, with any relative path in it taken from that folder."""
    tags = SETTINGS[name].tags
    if Tag.PATH in tags or (Tag.CODE in tags and file_of(value)):
        return _join(folder, value)
    if name == "device":
        return "+".join(_device_beside(folder, part) for part in split_devices(value))
    return value


def _device_beside(folder: Path, device: str) -> str:
    file = device.removeprefix("sim:")
    is_shipped = (
        file in yaml_file.shipped_names(yaml_file.DEVICES) and not (folder / file).is_file()
    )
    return device if file == device or is_shipped else "sim:" + _join(folder, file)


def _join(folder: Path, relative: str) -> str:
    return os.path.normpath(folder / os.path.expanduser(relative))


def point_to_yaml(point: Point, options: Options, cwd: Path, is_whole: bool = False) -> str:
    """`cwd` is what the point's paths are relative to. `is_whole` keeps settings of no effect."""
    unused = {"world_size", *(("episodes", "steps") if point.duration_s else ())}
    if point.has_own_model:  # it may have its own shapes, and then these were never used
        unused |= {
            n for n in ("state_size", "state_dtype") if getattr(point, n) == getattr(Point, n)
        }
    if not is_whole:
        unused |= _without_effect(point)
    content: dict[str, Any] = {}
    for name, value in asdict(point).items():
        if value is not None and name not in unused:
            value = _absolute(name, value, cwd)
            # In a list, a comma is no sweep.
            content[name] = [value] if isinstance(value, str) and "," in value else value
    if options.model_args:  # as JSON, in which no text can be taken for a number
        content["model_args"] = json.dumps(model_args.with_paths_in(cwd, options.model_args))
    if options.timeout_s != Options.timeout_s:
        content["timeout_s"] = options.timeout_s
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, width=10_000)


def _without_effect(point: Point) -> set[str]:
    """The settings that this point's model, device and load never read."""
    is_unused = {
        ("nlayers", "width"): point.has_own_model or point.model == "noop",
        ("out_features",): point.has_own_model or point.model == "noop" or point.env,
        ("state_size", "state_dtype"): point.env and not point.has_own_model,
        ("eval_mode", "check"): not point.has_own_model and point.eval_mode and point.check,
        ("cuda_graphs",): not point.cuda_graphs,
        ("agents",): point.agents == 1,
        ("model_copies",): point.model_copies == 1,
        ("arrivals",): not point.rate,
        ("think_ms", "think"): not (point.thinks or point.is_emulated),
        ("batch", "max_batch", "max_wait_ms"): not point.served,
        names_of(ROBOTS): not point.control_hz,
        names_of(ServerSettings): point.target,
        names_of(LearnerSettings): not point.train_batch,
    }
    return {name for names, applies in is_unused.items() if applies for name in names}


def _absolute(name: str, value: Any, cwd: Path) -> Any:
    if name in names_of(Tag.CODE) and ":" in value and not file_of(value):
        # A module in the working directory cannot be imported from another.
        module, _, last = value.rpartition(":")
        package = cwd.joinpath(*module.split("."))
        for file in (package / "__init__.py", Path(f"{package}.py")):
            if os.path.isfile(file):
                return f"{file}:{last}"
    return _with_path_in(cwd, name, value)
