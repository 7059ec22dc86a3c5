"""`compare`: judge two runs, and keep both reports beside the verdict."""

import os
from pathlib import Path

from bench.analysis.load import load_report
from bench.analysis.read.saved_run import read_saved_report
from bench.analysis.report import ComparisonReport
from bench.analysis.verdicts.compare import compare
from bench.output.report_json import to_content
from bench.store import codec
from bench.store.codec import JsonObject
from bench.store.files import write_atomically
from bench.store.folder import RunFolder, read_json
from bench.store.headers import ComparisonHeader
from bench.store.upgrade import FORMAT


def compare_runs(old: Path, new: Path, tolerance: float, run_dir: str | None) -> ComparisonReport:
    """Each side is a run folder, or a copy of its report.json."""
    before, after = _content_of(old), _content_of(new)
    comparison = compare(read_saved_report(before, old), read_saved_report(after, new), tolerance)
    folder = RunFolder.create(run_dir)
    write_atomically(folder.compared_path("old"), codec.encode(before))
    write_atomically(folder.compared_path("new"), codec.encode(after))
    folder.write_header(ComparisonHeader(format=FORMAT, command="compare", tolerance=tolerance))
    return ComparisonReport(folder.path, comparison)


def _content_of(path: Path) -> JsonObject:
    if os.path.isdir(path):
        return to_content(load_report(path, trace_requests=0))
    return read_json(path)
