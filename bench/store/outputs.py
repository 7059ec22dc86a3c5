"""Choose where the outputs go, so that none replaces a file that is the user's."""

import contextlib
import itertools
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BadInput
from bench.store.files import check_writable, reading
from bench.store.folder import is_run_folder, read_json

IsOurs = Callable[[Path], bool]  # judges a regular file by its content
TRACE_STARTS = '{"displayTimeUnit":"ns","otherData":'
_COMMANDS = ("run", "advise", "tune", "forward", "compare", "report")
_YAML_BYTES = 4 << 20  # more than any that can be read back


@dataclass(frozen=True)
class Copy:
    """A second path for report.json. If the user named it, it is always overwritten."""

    path: Path
    is_named: bool = True

    def check_writable(self) -> None:
        if self.is_named or not os.path.isdir(self.path):
            check_writable(self.path)


def place(folder: Path, files: Mapping[str, IsOurs]) -> dict[str, Path]:
    """The path for each of those names, in `folder` or else in `report/` below it.

    An earlier output keeps its path, so that none goes stale. New ones stay together, in the first
    folder where none of the names is taken.
    """
    paths: dict[str, Path] = {}
    for candidate in itertools.chain([folder], free_folders(folder / "report")):
        found = [name for name in files if os.path.lexists(candidate / name)]
        ours = [name for name in found if holds_ours(candidate / name, files[name])]
        paths = {name: candidate / name for name in (files if ours == found else ours)} | paths
        if len(paths) == len(files):
            break
    return paths


def free_folders(path: Path) -> Iterator[Path]:
    """`path`, `path-2` and so on, but for those that are a file, a link or a run folder."""
    for candidate in itertools.chain([path], (Path(f"{path}-{n}") for n in itertools.count(2))):
        is_plain = os.path.isdir(candidate) and not os.path.islink(candidate)
        if not os.path.lexists(candidate) or (is_plain and not is_run_folder(candidate)):
            yield candidate


def holds_ours(path: Path, is_ours: IsOurs) -> bool:
    """A link, a folder, a pipe and a file that cannot be read are never ours."""
    with contextlib.suppress(BadInput):
        return os.path.isfile(path) and not os.path.islink(path) and is_ours(path)
    return False


def is_report(path: Path) -> bool:
    if not _start_of(path).startswith('{\n "'):
        return False
    content = read_json(path)
    has_results = bool(content.keys() & {"benchmark_results", "forward", "verdict"})
    return has_results and content.get("command") in _COMMANDS


def is_page(path: Path) -> bool:
    start = _start_of(path).lstrip()
    return start.startswith("<!doctype html>\n") and "\n<title>actorbench report " in start


def is_trace(path: Path) -> bool:
    """Any Chrome trace may have the first two keys, so what follows them counts too."""
    rests = ('{},"traceEvents":[\n', '{"simulated": [', '{"emulated": [', '{"warnings": [')
    return _start_of(path).startswith(tuple(TRACE_STARTS + rest for rest in rests))


# What a report with results has.
REPORT_FILES = {"report.json": is_report, "report.html": is_page, "trace.json": is_trace}


def read_yaml(path: Path) -> tuple[str, list[str]]:
    """A YAML file's comment lines, unwrapped, and its other lines."""
    lines = _start_of(path, _YAML_BYTES).splitlines()
    comment = " ".join(line[1:].strip() for line in lines if line.startswith("#"))
    return comment, [line for line in lines if line and not line.startswith("#")]


def _start_of(path: Path, size: int = 512) -> str:
    with reading(path) as file:
        return file.read(size).decode(errors="replace")
