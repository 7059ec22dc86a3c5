"""`report`: rebuild all outputs from a run folder, or from recordings."""

import argparse
from pathlib import Path

from bench.analysis.load import is_run_folder, load_report
from bench.analysis.read.recordings import read_recordings
from bench.analysis.recording import analyse_recordings
from bench.analysis.report import Report
from bench.cli.console import json_if, named_copy, say, show
from bench.errors import BadInput
from bench.output.event_text import render_events
from bench.output.spreadsheet import render_csv
from bench.plan.settings import SETTINGS


def command(args: argparse.Namespace) -> int:
    folders = [Path(name) for name in args.folders]
    if args.events:
        if any(map(is_run_folder, folders)):
            raise BadInput("--events is for recordings; a run's events are in its trace.json")
        say(render_events(read_recordings(folders), args.skip))
        return 0
    text = args.settings.get("trace_requests")
    report = read(
        folders, args.skip, None if text is None else SETTINGS["trace_requests"].read(text)
    )
    if args.csv and "benchmark_results" not in report.content:
        raise BadInput(f"--csv gives a row for each point, and {folders[0]} has no points")
    show(report, folders[0], named_copy(args.settings), _csv if args.csv else json_if(args.json))
    return 0


def read(folders: list[Path], skip: int = 0, trace_requests: int | None = None) -> Report:
    if not any(map(is_run_folder, folders)):
        return analyse_recordings(read_recordings(folders), skip, trace_requests)
    if len(folders) > 1:
        raise BadInput("report takes one run folder; only recordings merge. Did you mean compare?")
    if skip:
        raise BadInput("--skip is for recordings; a run leaves out its own --warmup_s")
    return load_report(folders[0], trace_requests)


def _csv(report: Report) -> str:
    return render_csv(report.content)
