"""`report`: rebuild all outputs from a run folder, from recordings, or from a profiler's trace."""

import argparse
import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from tqdm import tqdm

from bench.analysis.load import load
from bench.analysis.read.recording_files import OnProgress, size_of, unobserved
from bench.analysis.read.recordings import read_recordings
from bench.analysis.report import ResultsReport
from bench.cli.command import VERBOSE, AddFlag, Command, checked_copy, json_if, say, show, typed
from bench.errors import BadInput
from bench.host.streams import printable_line, say_on_stderr
from bench.output.spreadsheet import render_csv, render_events
from bench.plan import values
from bench.plan.settings import SETTINGS
from bench.store.folder import is_run_folder
from bench.store.outputs import free_folders

SLOW_BYTES = 20_000_000  # from this much input on, there is progress on stderr
_GZIP_RATIO = 20  # what a profiler's trace typically shrinks by


def _add_flags(add: AddFlag) -> None:
    text = "folders, or traces of torch.profiler; the outputs go into the first folder, if any"
    add("paths", nargs="+", metavar="PATH", help=text)
    text = "leave out each recorded process's first N iterations (default: 0)"
    add("--skip", type=typed(values.whole(0, 10**9)), default=0, metavar="N", help=text)


def _act(args: argparse.Namespace) -> int:
    paths = [Path(name) for name in args.paths]
    if args.events:
        return _list_events(paths, args.skip)
    trace_requests = None
    if "trace_requests" in args.settings:
        trace_requests = SETTINGS["trace_requests"].read(args.settings["trace_requests"])
    copy = checked_copy(args.settings)
    with _progress(paths) as progress:
        report = load(paths, args.skip, trace_requests, progress)
    text = json_if(args.json, report)
    if args.csv:
        if not isinstance(report, ResultsReport):
            raise BadInput(f"--csv gives a row for each point, and {paths[0]} has no points")
        text = render_csv(report)
    show(report, _output_folder(paths), copy, text, is_verbose=args.verbose)
    return 0


def _list_events(paths: list[Path], skip: int) -> int:
    if any(map(is_run_folder, paths)):
        raise BadInput("--events is for recordings; a run's events are in its trace.json")
    if any(map(os.path.isfile, paths)):
        raise BadInput("--events is for folders with recordings, and takes no file")
    with _progress(paths) as progress:
        found = read_recordings(paths, progress)
    say(render_events(found, skip))
    return 0


def _output_folder(paths: list[Path]) -> Path:
    if first := next((path for path in paths if path.is_dir()), None):
        return first
    stem = re.sub(r"(\.pt\.trace)?(\.json)?(\.gz)?$", "", paths[0].name, flags=re.I)
    return next(free_folders(Path("reports") / f"profile-{stem[:200]}"))


@contextlib.contextmanager
def _progress(paths: list[Path]) -> Iterator[OnProgress]:
    """A bar on a terminal, and otherwise one plain line for each stage."""
    sizes = [size_of(path) * (_GZIP_RATIO if path.suffix == ".gz" else 1) for path in paths]
    if sum(sizes) < SLOW_BYTES:
        yield unobserved
        return
    form = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
    with tqdm(total=1, bar_format=form, leave=False, disable=None) as bar:
        stages: set[str] = set()

        def update(stage: str, share: float) -> None:
            stage = printable_line(stage)
            if stage not in stages and bar.disable:
                say_on_stderr(stage)
            stages.add(stage)
            if not bar.disable:
                bar.n = share
                bar.set_description_str(stage)

        yield update


REPORT = Command(
    name="report",
    summary="rebuild all outputs from a run folder, or analyse your own program's recordings or "
    "torch.profiler trace",
    examples=[
        "report reports/20260101-120000 --csv",
        "report host1/tl host2/tl --skip 5",
        "report trace.json.gz",
    ],
    act=_act,
    add_flags=_add_flags,
    formats={
        "--csv": "print one row for each point",
        "--events": "print every recorded event",
        **VERBOSE,
    },
    operands=" PATH...",
    measures=False,
    settings=("trace_requests", "output_file_path"),
)
