"""What all commands share: the record that describes one, and how its results are shown."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.analysis.report import Report, TuneReport
from bench.errors import BenchError, RunFailed
from bench.experiment.session import Outcome, naming_folder_if_interrupted
from bench.host.streams import discard_output, printable
from bench.output import publish
from bench.output.report_json import render_json
from bench.plan.settings import SETTINGS
from bench.store.outputs import Copy

AddFlag = Callable[..., object]  # argparse's `add_argument`
VERBOSE = {"--verbose": "also print the tables that are otherwise only in the HTML report"}
_BUDGET_NOT_KEPT = 3


@dataclass(frozen=True, kw_only=True)
class Command:
    name: str
    summary: str
    examples: list[str]
    act: Callable[[argparse.Namespace], int]  # returns the exit code
    add_flags: Callable[[AddFlag], None] = lambda add: None  # those that are no settings
    formats: Mapping[str, str] = field(default_factory=dict)  # flags like --json, with their help
    operands: str = ""
    measures: bool = True  # if so, torchrun's other ranks take part
    settings: tuple[str, ...] = tuple(SETTINGS)
    common: tuple[str, ...] = ()  # the settings that --help shows first
    # Settings that it accepts, since a scenario may have them, but that --help does not show.
    unused: tuple[str, ...] = ()
    # What --help shows, where the command's default is not the table's.
    defaults: Mapping[str, str] = field(default_factory=lambda: {"output_file_path": "none"})


def typed(parse_value: Callable[[str], Any]) -> Callable[[str], Any]:
    """One of `plan.values`' parsers, as the `type` of a flag."""

    def read(text: str) -> Any:
        try:
            return parse_value(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return read


def conclude(outcome: Outcome, args: argparse.Namespace) -> int:
    text, is_verbose = json_if(args.json, outcome.report), getattr(args, "verbose", False)
    with naming_folder_if_interrupted(outcome.folder):
        show(outcome.report, outcome.folder, outcome.copy, text, outcome.error, is_verbose)
    tuned = outcome.report.tuned if isinstance(outcome.report, TuneReport) else None
    return _BUDGET_NOT_KEPT if tuned and not tuned.met else 0


def show(
    report: Report,
    folder: Path,
    copy: Copy | None,
    text: str | None = None,
    error: BenchError | None = None,
    is_verbose: bool = False,
) -> None:
    """Raises `error`, or the failure to write, once all that can be saved and said has been.

    Without `text`, prints the tables, where the files are, and last of all the answer.
    """
    where = ""
    try:
        where = publish.write_files(report, folder, copy)
    except RunFailed as failure:
        error = error or failure
    if text is None:
        text = publish.render_text(report, where, is_verbose)
    say([text])
    if error:
        raise error


def say(lines: Iterable[str]) -> None:
    """Print results. A reader that has seen enough, as `head` does, changes no exit code."""
    try:
        for line in lines:
            print(printable(line))  # noqa: T201
        sys.stdout.flush()
    except OSError as error:
        discard_output(1)
        if not isinstance(error, BrokenPipeError):
            raise RunFailed(f"cannot write to stdout: {error.strerror}") from None


def json_if(wanted: bool, report: Report) -> str | None:
    return render_json(report) if wanted else None


def checked_copy(flags: Mapping[str, str]) -> Copy | None:
    if "output_file_path" not in flags:
        return None
    copy = Copy(Path(SETTINGS["output_file_path"].read(flags["output_file_path"])))
    copy.check_writable()
    return copy
