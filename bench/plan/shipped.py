"""Find the scenarios and simulated devices that come with actorbench."""

import os
from pathlib import Path

from bench.errors import BadInput

_PACKAGE = Path(__file__).resolve().parents[1]
# A wheel holds the folder inside the package; a checkout holds it beside.
SCENARIOS = (_PACKAGE if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent) / "configs"
DEVICES = SCENARIOS / "devices"


def names(folder: Path) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def locate(name: str, folder: Path) -> Path:
    """The user's file of that name, or else the shipped one."""
    if os.path.exists(name) and not os.path.isdir(name):
        return Path(name)
    if name in names(folder):
        return folder / f"{name}.yaml"
    raise BadInput(f"there is no file {name}; the shipped names are {', '.join(names(folder))}")
