"""`compare`: judge two runs, and keep both reports beside the verdict."""

import argparse
import os
from pathlib import Path

from bench.analysis.load import load_report
from bench.analysis.read.saved_run import read_saved_report
from bench.analysis.report import ComparisonReport
from bench.analysis.verdicts.compare import EXIT_CODES, compare
from bench.cli.command import AddFlag, Command, checked_copy, json_if, show, typed
from bench.output.report_json import to_content
from bench.output.verdict_text import render_markdown
from bench.plan import values
from bench.store import codec
from bench.store.codec import JsonObject
from bench.store.files import write_atomically
from bench.store.folder import RunFolder, read_json
from bench.store.headers import ComparisonHeader
from bench.store.upgrade import FORMAT


def _compare_runs(old: Path, new: Path, tolerance: float, run_dir: str | None) -> ComparisonReport:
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


def _add_flags(add: AddFlag) -> None:
    for side in ("old", "new"):
        add(side, metavar=side.upper(), help="a run folder, or its report.json")
    text = "the loss that counts as a regression (default: 10%%)"
    add("--tolerance", type=typed(values.share), default="10%", metavar="X", help=text)


def _act(args: argparse.Namespace) -> int:
    copy, run_dir = checked_copy(args.settings), args.settings.get("run_dir")
    report = _compare_runs(Path(args.old), Path(args.new), args.tolerance, run_dir)
    text = json_if(args.json, report)
    if args.markdown:
        text = render_markdown(report.comparison)
    show(report, report.folder, copy, text)
    return EXIT_CODES[report.comparison.verdict]


COMPARE = Command(
    name="compare",
    summary="judge two runs: did it get slower?",
    examples=["compare reports/before reports/after --tolerance 5% --markdown"],
    act=_act,
    add_flags=_add_flags,
    formats={"--markdown": "print it for a pull request"},
    operands=" OLD NEW",
    measures=False,
    settings=("run_dir", "output_file_path"),
)
