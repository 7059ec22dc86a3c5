"""Import the function that `FILE.py:NAME` or `MODULE:NAME` names."""

import importlib
import importlib.util
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from bench.errors import BadInput


def resolve(reference: str) -> Callable[..., Any]:
    source, _, name = reference.rpartition(":")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module = _from_file(Path(source)) if source.endswith(".py") else _from_name(source)
    found = getattr(module, name, None)
    if not callable(found):
        raise BadInput(f"{source} has no function or class called {name}")
    return found


def _from_name(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and lacks something of its own
        raise BadInput(f"host {socket.gethostname()} has no module {name}") from None


def _from_file(path: Path) -> ModuleType:
    path = path.resolve()
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))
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
