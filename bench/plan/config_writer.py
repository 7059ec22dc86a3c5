"""One point as a YAML file that `--config` reads back the same from any directory."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from bench.plan import model_args
from bench.plan.config import with_path_in
from bench.plan.settings import Options, Point, Tag, names_of
from bench.plan.values import file_of


def point_to_yaml(point: Point, options: Options, cwd: Path) -> str:
    """`cwd` is what the point's paths are relative to."""
    unused = {"world_size", *(("episodes", "steps") if point.duration_s else ())}
    if point.has_own_model:  # it may have its own shapes, and then these were never used
        unused |= {
            n for n in ("state_size", "state_dtype") if getattr(point, n) == getattr(Point, n)
        }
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


def _absolute(name: str, value: Any, cwd: Path) -> Any:
    if name in names_of(Tag.CODE) and ":" in value and not file_of(value):
        # A module in the working directory cannot be imported from another.
        module, _, last = value.rpartition(":")
        package = cwd.joinpath(*module.split("."))
        for file in (package / "__init__.py", Path(f"{package}.py")):
            if os.path.isfile(file):
                return f"{file}:{last}"
    return with_path_in(cwd, name, value)
