"""From any folder that actorbench wrote to its report."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import Report
from bench.analysis.sweep import analyse
from bench.analysis.verdicts.advice import advise
from bench.analysis.verdicts.compare import compare
from bench.analysis.verdicts.forward import analyse_forward
from bench.errors import BadInput
from bench.store.folder import RunFolder, read_json, reading

COMPARED = ("old", "new")  # the reports that a comparison's folder keeps in raw/


def is_run_folder(path: Path) -> bool:
    return os.path.exists(RunFolder(path).header_path) or os.path.isdir(path / "raw")


def load_report(path: Path, trace_requests: int | None = None) -> Report:
    folder = RunFolder(path)
    header = folder.read_header()
    if header.get("command") == "compare":
        with reading(folder.header_path):
            old, new = (read_json(path / "raw" / f"{side}.json") for side in COMPARED)
            return Report(compare(old, new, header["tolerance"]) | {"run_dir": str(path)})
    run = SavedRun.open(path)
    if run.command == "forward":
        return analyse_forward(run)
    if trace_requests is not None:
        options = replace(run.plan.options, trace_requests=trace_requests)
        run = replace(run, plan=replace(run.plan, options=options))
    with reading(path):
        report = analyse(run)
        if run.command == "advise":
            report.content["advice"] = advise(run.plan, report.results)
    return report


def load_results(path: Path) -> dict[str, Any]:
    """A measured sweep's content, from its run folder or from a copy of its report.json."""
    content = load_report(path, 0).content if os.path.isdir(path) else read_json(path)
    if content.get("command") not in ("run", "advise"):
        raise BadInput(f"{path} holds no results of `run` or `advise`")
    return content
