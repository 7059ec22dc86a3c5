"""The end of every command: write the files, then print."""

import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from bench.analysis.report import Report, TuneReport
from bench.errors import BenchError, RunFailed
from bench.experiment.outcome import Outcome
from bench.host.streams import discard_output, printable
from bench.output import publish
from bench.output.report_json import render_json
from bench.plan.settings import SETTINGS
from bench.store.outputs import Copy

_BUDGET_NOT_KEPT = 3


def conclude(outcome: Outcome, as_json: bool) -> int:
    text = json_if(as_json, outcome.report)
    show(outcome.report, outcome.folder, outcome.copy, text, outcome.error)
    tuned = outcome.report.tuned if isinstance(outcome.report, TuneReport) else None
    return _BUDGET_NOT_KEPT if tuned and not tuned.met else 0


def show(
    report: Report,
    folder: Path,
    copy: Copy | None,
    text: str | None = None,
    error: BenchError | None = None,
) -> None:
    """Raises `error`, or the failure to write, once all that can be saved and said has been.

    Without `text`, prints the tables and where the files are.
    """
    where = ""
    try:
        where = publish.write_files(report, folder, copy)
    except RunFailed as failure:
        error = error or failure
    if text is None:
        text = f"{publish.render_text(report)}\n\n{where}".strip("\n")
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
