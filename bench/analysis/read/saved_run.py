"""A run folder that holds measurements, with the plan that its run.json describes."""

from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from bench.analysis.read.events import Events
from bench.analysis.read.group import read_group
from bench.errors import Damaged
from bench.plan.saved import restore_plan
from bench.plan.sweep import Plan
from bench.store import codec
from bench.store.folder import PROFILE_PASS, GroupId, RunFolder
from bench.store.headers import MeasuringHeader

Header = TypeVar("Header", bound=MeasuringHeader)


@dataclass(frozen=True)
class SavedRun(Generic[Header]):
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
        events = read_group(self.folder.load(point, repeat), self.plan.points[point], path)
        if repeat != PROFILE_PASS and not events.measured.any():
            raise Damaged(path, "it holds no measured request")
        return events


def open_run(folder: RunFolder, kind: type[Header]) -> SavedRun[Header]:
    header = codec.convert(folder.read_header(), kind, folder.header_path)
    plan = restore_plan(header.points, header.swept, header.options, folder.header_path)
    if {point.think_from for point in plan.points} - {None, *header.think_times}:
        raise Damaged(folder.header_path, "it lacks the think times of a point's think_from")
    return SavedRun(folder, header, replace(plan, think_times=header.think_times))
