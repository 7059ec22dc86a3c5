"""`--think_from`: the think times and request sizes of a run folder, or of recordings."""

from pathlib import Path

import numpy as np

from bench.analysis.read.events import Events
from bench.analysis.read.recording_events import read_events
from bench.analysis.read.recordings import read_recordings
from bench.analysis.read.saved_run import open_run
from bench.errors import BadInput
from bench.plan.settings import Tag, names_of
from bench.store.folder import RunFolder, is_run_folder
from bench.store.headers import SweepHeader, ThinkTimes

_ALIKE = 1.1  # think times within this factor are one kind


def read_think_times(name: str) -> ThinkTimes:
    try:
        path = Path(name)
        if not path.is_dir():
            raise BadInput("there is no such folder; name a run folder, or one with recordings")
        if is_run_folder(path):
            return _summarise(_of_a_run(path))
        return _summarise([read_events(read_recordings([path]), skip=0).events])
    except BadInput as error:
        raise BadInput(f"--think_from {name}: {error}") from None


def _of_a_run(path: Path) -> list[Events]:
    """The repeats of the point with the fewest observers, who waited least for a core."""
    folder = RunFolder(path)
    if (command := folder.read_header().get("command")) in ("forward", "compare"):
        raise BadInput(f"`{command}` wrote it, and measures no workers")
    run = open_run(folder, SweepHeader)
    points = run.plan.points
    repeats = {i: folder.repeats_of(i, run.plan.options.repeats) for i in range(len(points))}
    measured = [index for index in repeats if repeats[index]]
    if not measured:
        raise BadInput("it holds no finished point")
    for name in names_of(Tag.THINKING):
        if len({getattr(points[index], name) for index in measured}) > 1:
            raise BadInput(f"its points differ in {name}; measure the one that you mean alone")
    index = min(measured, key=lambda i: (points[i].in_flight, points[i].observers))
    return [run.read_events(index, repeat) for repeat in repeats[index]]


def _summarise(groups: list[Events]) -> ThinkTimes:
    """Every request counts, so even the rarest pause keeps its length and its weight."""
    taken = [(each.requests, each.measured & each.thought_in_full) for each in groups]
    think_us = np.concatenate([(own.sent - own.think_start)[rows] / 1e3 for own, rows in taken])
    states = np.concatenate([own.states[rows] for own, rows in taken])
    is_known = np.isfinite(think_us)
    if not is_known.any():
        raise BadInput(
            "it shows no thinking between a reply and the next request; measure for longer, or "
            "record a worker that waits for each reply inside `timeline.request`"
        )
    think_us = think_us[is_known].clip(0)
    states = np.rint(states[is_known]).astype(np.int64).clip(1)
    level = (np.log1p(think_us) / np.log(_ALIKE)).astype(np.int64)
    _, firsts, kind, counts = np.unique(
        states * (level.max() + 1) + level,
        return_index=True,
        return_inverse=True,
        return_counts=True,
    )
    means = np.bincount(kind, think_us) / counts
    return ThinkTimes(means.round(3).tolist(), states[firsts].tolist(), counts.tolist())
