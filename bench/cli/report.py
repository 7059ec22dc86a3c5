"""`report`: rebuild all outputs from a run folder, or from recordings."""

import argparse
from pathlib import Path

from bench.analysis.load import load
from bench.analysis.read.recordings import read_recordings
from bench.analysis.report import ResultsReport
from bench.cli.command import AddFlag, Command, typed
from bench.cli.console import json_if, named_copy, say, show
from bench.errors import BadInput
from bench.output.event_text import render_events
from bench.output.spreadsheet import render_csv
from bench.plan import values
from bench.plan.settings import SETTINGS
from bench.store.folder import is_run_folder


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    add("folders", nargs="+", metavar="DIR", help="the outputs go into the first")
    add_form("--csv", action="store_true", help="print one row for each point")
    add_form("--events", action="store_true", help="print every recorded event")
    text = "leave out each recorded process's first N iterations (default: 0)"
    add("--skip", type=typed(values.whole(0, 10**9)), default=0, metavar="N", help=text)


def _act(args: argparse.Namespace) -> int:
    folders = [Path(name) for name in args.folders]
    if args.events:
        if any(map(is_run_folder, folders)):
            raise BadInput("--events is for recordings; a run's events are in its trace.json")
        say(render_events(read_recordings(folders), args.skip))
        return 0
    trace_requests = None
    if "trace_requests" in args.settings:
        trace_requests = SETTINGS["trace_requests"].read(args.settings["trace_requests"])
    report = load(folders, args.skip, trace_requests)
    text = json_if(args.json, report)
    if args.csv:
        if not isinstance(report, ResultsReport):
            raise BadInput(f"--csv gives a row for each point, and {folders[0]} has no points")
        text = render_csv(report)
    show(report, folders[0], named_copy(args.settings), text)
    return 0


COMMAND = Command(
    name="report",
    summary="rebuild all outputs from a run folder, or from recordings of your own program",
    examples=["report reports/20260101-120000 --csv", "report host1/tl host2/tl --skip 5"],
    act=_act,
    add_flags=_add_flags,
    operands=" DIR...",
    measures=False,
    settings=("trace_requests", "output_file_path"),
)
