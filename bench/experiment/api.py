"""`bench.run` and `bench.load`."""

import os
import subprocess
from pathlib import Path
from typing import Any

from bench.analysis.load import load as load_folders
from bench.errors import BadInput, RunFailed
from bench.experiment import other_ranks
from bench.experiment import run as sweep
from bench.experiment.session import run_session
from bench.output.publish import write_files
from bench.output.report_json import to_content
from bench.plan.as_arguments import speaking_of_arguments
from bench.plan.settings import Tag, lookup, names_of
from bench.plan.values import to_text
from bench.processes import torchrun


@speaking_of_arguments()
def run(**settings: Any) -> dict[str, Any]:
    """Measure, and return the content of report.json. Settings are the flags; a list is a sweep.

    Raises `BadInput` or `RunFailed`. Finished points stay in the run folder, for `load`. Under
    torchrun every rank calls this, and all but rank 0 get an empty dict.
    """
    for name in names_of(Tag.CODE):
        _check_is_text(name, settings.get(name))
    flags = {lookup(k).name: to_text(value) for k, value in settings.items() if value is not None}
    world = torchrun.world()
    if world and world.rank:
        if subprocess.call(other_ranks.command_of_rank(flags), stdin=subprocess.DEVNULL):
            raise RunFailed("the run failed")
        return {}
    outcome = run_session(lambda supervisor: sweep.begin(supervisor, flags), sweep.script)
    write_files(outcome.report, outcome.folder, outcome.copy)
    if outcome.error:
        outcome.error.add_note(f"What finished is in {outcome.folder}.")
        raise outcome.error
    return to_content(outcome.report)


def _check_is_text(name: str, given: Any) -> None:
    for value in given if isinstance(given, list | tuple) else [given]:
        if value is not None and not isinstance(value, str | os.PathLike):
            remedy = f'put a function for it in a file, and pass {name}="FILE.py:NAME"'
            if name == "model":
                remedy += ", or save it and pass the path of the .pt2, .pt, .onnx or .zip file"
            raise BadInput(
                f"{name} is a {type(value).__name__} object, but other processes must load it by "
                f"name; {remedy}"
            )


@speaking_of_arguments()
def load(*folders: str | os.PathLike[str], skip: int = 0) -> dict[str, Any]:
    """The content of report.json for a run folder, recordings or profiles. Writes nothing."""
    if not folders:
        raise TypeError("load() needs a folder")
    return to_content(load_folders([Path(folder) for folder in folders], skip))
