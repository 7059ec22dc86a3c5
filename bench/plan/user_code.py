"""Import the function that `FILE.py:NAME` or `MODULE:NAME` names."""

import importlib
import importlib.util
import os
import re
import socket
import sys
import sysconfig
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from bench.errors import BadInput
from bench.plan.settings import ModelSettings, Tag, names_of
from bench.plan.values import file_of

Settings = TypeVar("Settings", bound=ModelSettings)


def anchored(settings: Settings) -> Settings:
    """The settings with absolute paths. Call it before user code, which may change directory."""
    _put_first(os.getcwd())
    absolute: dict[str, Any] = {
        name: os.path.join(os.getcwd(), text)
        for name, text in vars(settings).items()
        if name in names_of(Tag.CODE) and file_of(text)
    }
    return replace(settings, **absolute)


def resolve(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    found = getattr(import_source(source), name, None)
    if not callable(found):
        raise BadInput(f"{source} has no function or class called {name}")
    return found


def import_source(source: str) -> ModuleType:
    """`source` is a file, or a module that is installed or in the working directory."""
    _put_first(os.getcwd())
    if not source.endswith(".py"):
        return _from_name(source)
    path = Path(source).resolve()
    _put_first(str(path.parent))
    return _from_package(path) or _from_file(path)


def last_own_line(error: BaseException) -> traceback.FrameSummary | None:
    """The last line of the user's code that the error passed through."""
    others = (
        str(Path(__file__).parents[1]),
        sysconfig.get_path("stdlib"),
        sysconfig.get_path("purelib"),
        "<",
    )
    frames = traceback.extract_tb(error.__traceback__)
    return next(
        (frame for frame in reversed(frames) if not frame.filename.startswith(others)), None
    )


def _put_first(folder: str) -> None:
    if folder not in sys.path:
        sys.path.insert(0, folder)


def _from_name(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and lacks something of its own
        raise BadInput(f"host {socket.gethostname()} has no module {name}") from None


def _from_package(path: Path) -> ModuleType | None:
    """Import a file as part of its package, so that it can import the rest. None without one."""
    root = path.parent
    needs_package = re.search(rb"^\s*from\s+\.", path.read_bytes(), re.MULTILINE)
    if needs_package:  # then its folder is a package even without an __init__.py
        root = root.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    *packages, stem = path.relative_to(root).with_suffix("").parts
    if not packages or any("." in part for part in (*packages, stem)):
        return None
    # Without the file's own folder at first, where model/model.py would hide the package `model`.
    sys.path[:] = [
        str(root),
        *(each for each in sys.path if each not in map(str, (root, path.parent))),
    ]
    try:
        package = importlib.import_module(".".join(packages))
    except ImportError:
        if needs_package:
            raise
        return None  # the file may not need what its package failed to import
    finally:
        sys.path.insert(1, str(path.parent))
    if path.parent not in [Path(folder).resolve() for folder in getattr(package, "__path__", [])]:
        return None  # something else has the package's name
    return package if stem == "__init__" else importlib.import_module(f"{package.__name__}.{stem}")


def _from_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that its neighbours and pickles find it.
    for name in (path.stem, f"_actorbench_{abs(hash(path))}"):
        loaded = sys.modules.get(name)
        if loaded is None:
            break
        if getattr(loaded, "__file__", None) == str(path):
            return loaded
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
