"""From a run folder to its report: one result for each point that was measured."""

from dataclasses import dataclass, replace

from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.metrics import repeats
from bench.analysis.metrics.profile import summarise_profile
from bench.analysis.metrics.summary import summarise
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.report import AdviceReport, SweepReport
from bench.analysis.result import Metrics, PointResult, Profile
from bench.analysis.units import duration, percent
from bench.analysis.verdicts.advice import advise
from bench.analysis.view import View
from bench.plan import limits
from bench.plan.settings import Options, Point
from bench.store.folder import PROFILE_PASS, GroupId
from bench.store.headers import SweepHeader

Sweep = SavedRun[SweepHeader]
# With the default --trace_requests, a long sweep shares this many, so that its trace still opens.
_TRACE_BUDGET = 200_000


@dataclass(frozen=True)
class _Repeat:
    metrics: Metrics
    notes: tuple[str, ...]


class SweepAnalysis:
    """Analyses one run folder, which may still be growing. Each saved group is read once."""

    def __init__(self) -> None:
        self._repeats: dict[GroupId, _Repeat] = {}
        self._profiles: dict[int, Profile | None] = {}
        self._views: dict[GroupId, View] = {}

    def result(self, run: Sweep, index: int) -> PointResult:
        """The point must have been measured at least once."""
        point = run.plan.points[index]
        groups = _groups_of(run, index)
        each = [self._repeat(run, group, is_shown=group == groups[0]) for group in groups]
        all_metrics = [repeat.metrics for repeat in each]
        metrics, profile = repeats.combine(all_metrics), self._profile(run, index)
        notes = sorted({note for repeat in each for note in repeat.notes})
        notes += _extrapolated(run, index, self._views[groups[0]])
        notes += _remarks_on_the_model(point, all_metrics)
        return PointResult(
            **structs.asdict(metrics),
            point=index + 1,
            settings=point,
            notes=notes,
            per_repeat=repeats.per_repeat(all_metrics),
            profile=profile,
            findings=find(RunEvidence(metrics, point, profile)),
        )

    def sweep_report(self, run: Sweep) -> SweepReport:
        plan = run.plan
        measured = [index for index in range(len(plan.points)) if _groups_of(run, index)]
        results = [self.result(run, index) for index in measured]
        profiled = [GroupId(index, PROFILE_PASS) for index in measured if index in self._profiles]
        left_out = set(run.header.left_out).difference(measured)
        return SweepReport(
            run=run,
            started=run.header.started,
            swept=plan.swept,
            repeats=plan.options.repeats,
            complete=all(group.point in left_out for group in run.missing()),
            results=results,
            views=[self._titled(run, _groups_of(run, index)[0]) for index in measured],
            profiles=[self._titled(run, group) for group in profiled],
        )

    def advice_report(self, run: Sweep) -> AdviceReport:
        sweep = self.sweep_report(run)
        return AdviceReport(**vars(sweep), advice=advise(run.plan, sweep.results))

    def _repeat(self, run: Sweep, group: GroupId, is_shown: bool) -> _Repeat:
        if group not in self._repeats or (is_shown and group not in self._views):
            events = run.read_events(*group)
            self._repeats[group] = _Repeat(summarise(events), events.notes)
            if is_shown:
                self._views[group] = View.of("", events, _requests_shown(run))
        return self._repeats[group]

    def _profile(self, run: Sweep, index: int) -> Profile | None:
        group = GroupId(index, PROFILE_PASS)
        if index not in self._profiles and run.folder.has(*group):
            events = run.read_events(*group)
            self._views[group] = View.of("", events, _requests_shown(run))
            self._profiles[index] = summarise_profile(events) if events.measured.any() else None
        return self._profiles.get(index)

    def _titled(self, run: Sweep, group: GroupId) -> View:
        """A title is known only at the end, since a later point may add to what is swept."""
        title = f"point {group.point + 1}"
        if run.plan.swept:
            title += f": {run.plan.label(group.point)}"
        if group.repeat == PROFILE_PASS:
            title += " (profile pass)"
        return replace(self._views[group], title=title)


def _groups_of(run: Sweep, index: int) -> list[GroupId]:
    measured = run.folder.repeats_of(index, run.plan.options.repeats)
    return [GroupId(index, repeat) for repeat in measured]


def _requests_shown(run: Sweep) -> int:
    wanted = run.plan.options.trace_requests
    if wanted != Options.trace_requests:
        return wanted
    return min(wanted, _TRACE_BUDGET // len(run.plan.points))


def _extrapolated(run: Sweep, index: int, view: View) -> list[str]:
    """A note for each simulated device that ran a batch beyond its curve."""
    point, largest = run.plan.points[index], max(view.batch_sizes[0].tolist(), default=0)
    devices = dict.fromkeys(point.device_of(agent) for agent in range(point.agents))
    return [
        f"Batches of up to {largest:,} ran, but the curve of {curve.name} ends at "
        f"{curve.sizes[-1]:,}; their cost is extrapolated."
        for name in devices
        if (curve := run.header.curves.get(name)) and largest > curve.sizes[-1]
    ]


def _remarks_on_the_model(point: Point, repeats: list[Metrics]) -> list[str]:
    notes, resolved = [], repeats[0].resolved
    cold = [(each.first_calls, each.window_s) for each in repeats if each.first_calls]
    if cold:
        calls, window_s = max(cold, key=lambda entry: entry[0].time_s)
        notes.append(
            f"Not every batch size could be warmed within {limits.WARMING_S} s, so {calls.count:,} "
            "first call(s) at a new size fell into the window. They took "
            f"{duration(calls.time_s)}, {percent(calls.time_s / window_s)} of it. A longer "
            "--warmup_s or a lower --max_batch leaves fewer."
        )
    gpus = [agent.gpu for agent in repeats[0].per_agent or [] if agent.gpu]
    if any(gpu.utilisation_percent is None and gpu.power_w is None for gpu in gpus):
        notes.append(
            "The GPU's utilisation and power are unknown. NVML gives them a second late, and not "
            "at all for a MIG slice; try --warmup_s 1."
        )
    if point.precision == "tf32" and not resolved.on_cuda:
        notes.append("--precision tf32 changes nothing without a GPU.")
    if point.compile != "none" and resolved.simulated:
        notes.append("--compile changes nothing on a simulated device; its curve sets the cost.")
    return notes
