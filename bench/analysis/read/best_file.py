"""Tell the best.yaml that `tune` wrote from one that the user has changed."""

import re
from pathlib import Path
from statistics import median

from bench.analysis.read.saved_run import SavedRun
from bench.analysis.result import PointResult
from bench.analysis.units import number
from bench.plan.config import point_to_yaml
from bench.store.headers import SweepHeader
from bench.store.outputs import place, read_yaml

BEST = "best.yaml"
# The whole comment of the file that a search leaves when it is cut short.
_PROVISIONAL = re.compile(
    r"The search did not finish\. Its best trial so far gave (\S+) states/s at a p95 of .{1,80}, "
    r"which no fresh repeats have confirmed\.( Simulated device: .*\.)?( The .* make together\.)?"
)


def place_best(run: SavedRun[SweepHeader], best: PointResult, trials: list[PointResult]) -> Path:
    """Where the best setting is, or is to be written."""

    def is_ours(path: Path) -> bool:
        comment, lines = read_yaml(path)
        meant = [best]
        if found := _PROVISIONAL.fullmatch(comment):
            meant = [trial for trial in trials if found[1] in _rates_so_far(trial)]
        return any(_are_settings_of(lines, run, each.point - 1) for each in meant)

    return place(run.folder.path, {BEST: is_ours})[BEST]


def is_provisional(path: Path) -> bool:
    """Whether an unfinished search wrote it. That is the only best.yaml to be replaced."""
    return bool(_PROVISIONAL.fullmatch(read_yaml(path)[0]))


def settings_yaml(run: SavedRun[SweepHeader], index: int) -> str:
    return point_to_yaml(run.plan.points[index], run.plan.options, Path(run.header.cwd))


def _are_settings_of(lines: list[str], run: SavedRun[SweepHeader], index: int) -> bool:
    """A setting that is newer than the run may be missing, and then has its default."""
    newer = vars(run.plan.points[index]).keys() - run.header.points[index].keys()
    today = settings_yaml(run, index).splitlines()
    return lines in (today, [line for line in today if line.partition(":")[0] not in newer])


def _rates_so_far(trial: PointResult) -> set[str]:
    """The trial's rate after each of its repeats."""
    rates = trial.per_repeat.states_per_s.values
    return {number(median(rates[: last + 1])) for last in range(len(rates))}
