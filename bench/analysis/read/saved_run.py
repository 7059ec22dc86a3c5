"""A run folder's header: what was planned, on which machine and with which versions."""

import os
import platform
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench.host import machine
from bench.plan.curve import Curve
from bench.plan.sweep import Plan
from bench.store.folder import RunFolder, reading
from bench.version import VERSION


@dataclass(frozen=True)
class SavedRun:
    folder: RunFolder
    command: str  # run, forward or advise
    plan: Plan
    curves: dict[str, Curve]
    cwd: str  # what the settings' paths are relative to
    about: dict[str, Any]  # started, machine and versions
    extra: dict[str, Any]  # the command's own

    def is_optional(self, index: int) -> bool:
        """`advise` adds graphs on its own, so a model that cannot be captured is no failure."""
        return self.command == "advise" and self.plan.points[index].cuda_graphs

    @staticmethod
    def begin(
        command: str,
        plan: Plan,
        curves: dict[str, Curve],
        versions: dict[str, Any],
        extra: dict[str, Any],
    ) -> "SavedRun":
        about = {
            "started": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
            "machine": machine.describe(),
            "versions": {"actorbench": VERSION, "python": platform.python_version(), **versions},
        }
        folder = RunFolder.create(plan.options.run_dir)
        folder.write_header(
            {
                "command": command,
                **plan.to_json(),
                "curves": {name: asdict(curve) for name, curve in curves.items()},
                "cwd": os.getcwd(),
                **about,
                "extra": extra,
            }
        )
        return SavedRun(folder, command, plan, curves, os.getcwd(), about, extra)

    @staticmethod
    def open(path: Path) -> "SavedRun":
        folder = RunFolder(path)
        header = folder.read_header()
        with reading(folder.header_path):
            curves = {name: Curve(**curve) for name, curve in header["curves"].items()}
            about = {key: dict(header[key]) for key in ("machine", "versions")}
            if header["command"] not in ("run", "forward", "advise"):
                raise ValueError(f"it names the unknown command {header['command']!r}")
            return SavedRun(
                *(folder, header["command"], Plan.from_json(header), curves, str(header["cwd"])),
                *({"started": str(header["started"]), **about}, dict(header["extra"])),
            )
