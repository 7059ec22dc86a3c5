"""What a run left behind, read back into types: its folder, its report.json and its best.yaml."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Generic, TypeVar

from msgspec import Struct

from bench.analysis.read.events import Events
from bench.analysis.read.group import read_group
from bench.analysis.result import PointResult
from bench.analysis.units import number
from bench.errors import BadInput, Damaged
from bench.host.machine import Machine
from bench.plan.config import point_to_yaml
from bench.plan.saved import restore_options, restore_plan, restore_point, restore_swept
from bench.plan.settings import SETTINGS, Options
from bench.plan.sweep import Plan
from bench.store import codec
from bench.store.codec import JsonObject
from bench.store.folder import PROFILE_PASS, GroupId, RunFolder
from bench.store.headers import MeasuringHeader, SweepHeader, Versions
from bench.store.outputs import place, read_yaml

Header = TypeVar("Header", bound=MeasuringHeader)
BEST = "best.yaml"
# The whole comment of the file that a search leaves when it is cut short.
_PROVISIONAL = re.compile(
    r"The search did not finish\. Its best trial so far gave (\S+) (?:trained )?states/s at a "
    r"p95 of .{1,160}, which no fresh repeats have confirmed\."
    r"( Simulated device: .*\.)?( The .* make together\.)?( The robots are .*\.)?"
)


@dataclass(frozen=True)
class SavedRun(Generic[Header]):
    """A run folder that holds measurements, with the plan that its run.json describes."""

    folder: RunFolder
    header: Header
    plan: Plan

    def missing(self) -> list[GroupId]:
        """The groups still to measure. Points take turns, so that drift affects them all alike."""
        options = self.plan.options
        passes = (
            [*range(options.repeats), PROFILE_PASS] if options.profile else range(options.repeats)
        )
        points = range(len(self.plan.points))
        groups = (GroupId(point, repeat) for repeat in passes for point in points)
        return [group for group in groups if not self.folder.has(*group)]

    def read_events(self, point: int, repeat: int) -> Events:
        path = self.folder.raw_path(point, repeat)
        group = self.folder.load(point, repeat)
        events = read_group(group, self.plan.points[point], path, repeat == PROFILE_PASS)
        if repeat != PROFILE_PASS and not events.measured.any():
            raise Damaged(path, "it holds no measured request")
        return events


def open_run(folder: RunFolder, kind: type[Header]) -> SavedRun[Header]:
    header = codec.convert(folder.read_header(), kind, folder.header_path)
    plan = restore_plan(header.points, header.swept, header.options, folder.header_path)
    if {point.think_from for point in plan.points} - {None, *header.think_times}:
        raise Damaged(folder.header_path, "it lacks the think times of a point's think_from")
    return SavedRun(folder, header, replace(plan, think_times=header.think_times))


@dataclass(frozen=True, kw_only=True)
class SavedReport:
    """A sweep's report.json, as `compare` needs it."""

    options: Options
    swept: tuple[str, ...]
    complete: bool
    machine: Machine
    versions: Versions
    stops_early: bool = False  # as `advise` does with a row that is settled
    cautions: tuple[str, ...] = ()
    results: list[PointResult]


class _Outline(Struct, frozen=True):
    swept: list[str]
    complete: bool
    machine: Machine
    versions: Versions
    benchmark_results: list[JsonObject]
    cautions: tuple[str, ...] = ()


def read_saved_report(content: JsonObject, path: Path) -> SavedReport:
    if content.get("command") not in ("run", "advise"):
        raise BadInput(f"{path} holds no results of `run` or `advise`")
    outline = codec.convert(content, _Outline, path)
    results = []
    for result in outline.benchmark_results:
        point = restore_point(_settings(content | result, sweeps=True), path)
        results.append(codec.convert(result | {"settings": point}, PointResult, path))
    return SavedReport(
        options=restore_options(_settings(content, sweeps=False), path),
        swept=restore_swept(outline.swept, path),
        complete=outline.complete,
        machine=outline.machine,
        versions=outline.versions,
        stops_early=content["command"] == "advise",
        cautions=outline.cautions,
        results=results,
    )


def _settings(content: JsonObject, sweeps: bool) -> JsonObject:
    names = [name for name, setting in SETTINGS.items() if setting.sweeps == sweeps]
    return {name: content[name] for name in names if name in content}


def place_best(run: SavedRun[SweepHeader], best: PointResult, trials: list[PointResult]) -> Path:
    """Where the best setting is, or is to be written. A file that the user changed is kept."""

    def is_ours(path: Path) -> bool:
        comment, lines = read_yaml(path)
        meant = [best]
        if found := _PROVISIONAL.fullmatch(comment):
            meant = [trial for trial in trials if found[1] in _rates_so_far(trial)]
        return any(_are_settings_of(lines, run, each.point - 1) for each in meant)

    return place(run.folder.path, {BEST: is_ours})[BEST]


def is_provisional(path: Path) -> bool:
    """Whether an unfinished search wrote this best.yaml. No other is ever replaced."""
    return bool(_PROVISIONAL.fullmatch(read_yaml(path)[0]))


def settings_yaml(run: SavedRun[SweepHeader], index: int, is_whole: bool = False) -> str:
    return point_to_yaml(run.plan.points[index], run.plan.options, Path(run.header.cwd), is_whole)


def _are_settings_of(lines: list[str], run: SavedRun[SweepHeader], index: int) -> bool:
    """An earlier release also wrote the settings that have no effect, and lacked the newer ones."""
    newer = vars(run.plan.points[index]).keys() - run.header.points[index].keys()
    for is_whole in (False, True):
        ours = settings_yaml(run, index, is_whole).splitlines()
        if lines in (ours, [line for line in ours if line.partition(":")[0] not in newer]):
            return True
    return False


def _rates_so_far(trial: PointResult) -> set[str]:
    """The trial's rate after each of its repeats."""
    rates = trial.per_repeat.rate.values
    return {number(median(rates[: last + 1])) for last in range(len(rates))}
