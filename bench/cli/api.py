"""`bench.run` and `bench.load`."""

import os
from pathlib import Path
from typing import Any

from bench.analysis.load import load_report
from bench.cli import measuring, report
from bench.cli.run import measure_sweep
from bench.errors import RunFailed
from bench.output.publish import write_files
from bench.plan.settings import lookup
from bench.plan.values import to_text
from bench.processes import torchrun


def run(**settings: Any) -> dict[str, Any]:
    """Measure, and return the content of report.json. Settings are the flags; a list is a sweep.

    Raises `BadInput` or `RunFailed`. Finished points stay in the run folder, for `load`. Under
    torchrun every rank calls this, and all but rank 0 get an empty dict.
    """
    flags = {lookup(k).name: to_text(value) for k, value in settings.items() if value is not None}
    world = torchrun.world()
    if world and world.rank:
        if torchrun.keep(world, flags):
            raise RunFailed("the run failed")
        return {}
    outcome = measure_sweep(flags, always_copy=False)
    path = outcome.run.folder.path
    found = load_report(path)
    write_files(found, path, measuring.copy_path(outcome.run.plan.options, flags))
    if outcome.error:
        outcome.error.add_note(f"What finished is in {path}.")
        raise outcome.error
    return found.content


def load(*folders: str | os.PathLike[str], skip: int = 0) -> dict[str, Any]:
    """The content of report.json for a run folder, or for recordings. Writes nothing."""
    if not folders:
        raise TypeError("load() needs a folder")
    return report.read([Path(folder) for folder in folders], skip).content
