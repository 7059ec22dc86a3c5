"""`compare`: judge two runs."""

import argparse
from pathlib import Path

from bench.analysis.verdicts.compare import EXIT_CODES
from bench.cli.command import AddFlag, Command, typed
from bench.cli.console import checked_copy, json_if, show
from bench.experiment.compare import compare_runs
from bench.output.verdict_text import render_markdown
from bench.plan import values


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    for side in ("old", "new"):
        add(side, metavar=side.upper(), help="a run folder, or its report.json")
    text = "the loss that counts as a regression (default: 10%%)"
    add("--tolerance", type=typed(values.share), default="10%", metavar="X", help=text)
    add_form("--markdown", action="store_true", help="print it for a pull request")


def _act(args: argparse.Namespace) -> int:
    copy, run_dir = checked_copy(args.settings), args.settings.get("run_dir")
    report = compare_runs(Path(args.old), Path(args.new), args.tolerance, run_dir)
    text = json_if(args.json, report)
    if args.markdown:
        text = render_markdown(report.comparison)
    show(report, report.folder, copy, text)
    return EXIT_CODES[report.comparison.verdict]


COMMAND = Command(
    name="compare",
    summary="judge two runs: did it get slower?",
    examples=["compare reports/before reports/after --tolerance 5% --markdown"],
    act=_act,
    add_flags=_add_flags,
    operands=" OLD NEW",
    measures=False,
    settings=("run_dir", "output_file_path"),
)
