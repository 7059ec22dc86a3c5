"""From a run folder to its report: one result for each point that was measured."""

from dataclasses import dataclass, replace

from msgspec import structs

from bench.analysis.findings.catalogue import find
from bench.analysis.findings.evidence import RunEvidence
from bench.analysis.findings.notes import (
    cut_short,
    extrapolated,
    queue_filling,
    remarks_on_the_model,
    wrong_curves,
)
from bench.analysis.findings.target import invalid, with_findings_across
from bench.analysis.metrics import repeats
from bench.analysis.metrics.profile import summarise_profile
from bench.analysis.metrics.summary import summarise
from bench.analysis.metrics.workload import Workload, describe_workloads
from bench.analysis.profile_result import Profile
from bench.analysis.read.saved_run import SavedRun, place_best
from bench.analysis.report import AdviceReport, SweepReport, TuneReport
from bench.analysis.result import Metrics, PointResult
from bench.analysis.verdicts.advice import Question, advise, still_to_measure
from bench.analysis.verdicts.ranking import Budget
from bench.analysis.verdicts.tuned import Search, judge
from bench.analysis.view import View
from bench.errors import Damaged
from bench.plan.saved import restore_space
from bench.plan.settings import Options
from bench.store.curve import Curve
from bench.store.folder import PROFILE_PASS, GroupId
from bench.store.headers import SweepHeader, Tuning

Sweep = SavedRun[SweepHeader]
# With the default --trace_requests, a long sweep shares this many, so that its trace still opens.
_TRACE_BUDGET = 200_000


@dataclass(frozen=True)
class _Repeat:
    metrics: Metrics
    notes: tuple[str, ...]
    warnings: tuple[str, ...]
    workloads: list[Workload]


class SweepAnalysis:
    """Analyses one run folder, which may still be growing. Each saved group is read once."""

    def __init__(self) -> None:
        self._repeats: dict[GroupId, _Repeat] = {}
        self._profiles: dict[int, Profile | None] = {}
        self._results: dict[int, tuple[object, PointResult]] = {}  # with what each was made from
        self._views: dict[GroupId, View] = {}

    def result(self, run: Sweep, index: int) -> PointResult:
        """The result of one point, which must have been measured at least once."""
        groups = _groups_of(run, index)
        source = (groups, run.folder.has(index, PROFILE_PASS), "world_size" in run.plan.swept)
        if index not in self._results or self._results[index][0] != source:
            self._results[index] = source, self._analyse(run, index, groups)
        return self._results[index][1]

    def _analyse(self, run: Sweep, index: int, groups: list[GroupId]) -> PointResult:
        point = run.plan.points[index]
        each = [self._repeat(run, group, is_shown=group == groups[0]) for group in groups]
        all_metrics = [repeat.metrics for repeat in each]
        metrics, profile = repeats.combine(all_metrics), self._profile(run, index)
        notes = sorted({note for repeat in each for note in repeat.notes})
        curves = [curve for curve in _curves_of(run, index) if curve]
        largest = max(self._views[groups[0]].batch_sizes[0].tolist(), default=0)
        notes += extrapolated(curves, largest) + remarks_on_the_model(point, all_metrics)
        per_repeat = repeats.per_repeat(all_metrics)
        tuning = run.header.extra.tuning or Tuning()
        evidence = RunEvidence(
            metrics=metrics,
            point=point,
            profile=profile,
            workloads=each[repeats.middle_of(all_metrics)].workloads,
            rates=per_repeat.requests_per_s.values,
            options=run.plan.options,
            swept=run.plan.swept,
            is_tuned=index in tuning.finals + tuning.rivals,
        )
        mismatches = wrong_curves(curves, metrics.resolved)
        return PointResult(
            **structs.asdict(metrics),
            point=index + 1,
            settings=point,
            notes=notes,
            per_repeat=per_repeat,
            profile=profile,
            findings=find(evidence),
            has_wrong_curve=bool(mismatches),
            warnings=(
                *dict.fromkeys(warning for repeat in each for warning in repeat.warnings),
                *mismatches,
                *invalid(index + 1, metrics),
                *queue_filling(index + 1, point, metrics),
                *cut_short(index + 1, point, all_metrics),
            ),
        )

    def sweep_report(self, run: Sweep) -> SweepReport:
        plan = run.plan
        results = self.results(run)
        measured = [result.point - 1 for result in results]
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
        question = question_of(run)
        # `advise` stops repeating a row once it is settled, so it may be complete with fewer.
        wanted = set(still_to_measure(question, sweep.results))
        lacking = {g.point for g in run.missing() if g.point in wanted or g.repeat == PROFILE_PASS}
        sweep = replace(sweep, complete=lacking <= set(run.header.left_out))
        return AdviceReport(**vars(sweep), advice=advise(question, sweep.results))

    def tune_report(self, run: Sweep) -> TuneReport:
        sweep = self.sweep_report(run)
        search = search_of(run, sweep.results)
        sweep = replace(sweep, complete=search.is_finished)
        if not search.trials:
            return TuneReport(**vars(sweep), tuned=None)
        workloads = self.workloads(run, search.best().point - 1)
        path = place_best(run, search.best(), search.trials)
        # If the user has changed best.yaml, the server's code spells the settings out.
        config = str(path) if path.parent == run.folder.path else None
        tuned = judge(search, workloads[0].curve if workloads else None, config)
        return TuneReport(**vars(sweep), tuned=tuned, best_path=path)

    def workloads(self, run: Sweep, index: int) -> list[Workload]:
        """What the point's first repeat shows of its workload and its model's cost."""
        return self._repeat(run, _groups_of(run, index)[0], is_shown=True).workloads

    def results(self, run: Sweep) -> list[PointResult]:
        """The results of the points that have been measured."""
        indexes = range(len(run.plan.points))
        results = [self.result(run, index) for index in indexes if _groups_of(run, index)]
        return with_findings_across(results)

    def _repeat(self, run: Sweep, group: GroupId, is_shown: bool) -> _Repeat:
        if group not in self._repeats or (is_shown and group not in self._views):
            events = run.read_events(*group)
            self._repeats[group] = _Repeat(
                summarise(events),
                events.notes,
                events.warnings,
                describe_workloads(events, _curves_of(run, group.point)),
            )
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


def question_of(run: Sweep) -> Question:
    extra, count = run.header.extra, len(run.plan.points)
    tables = extra.tables or (tuple(range(count)),)
    if [index for table in tables for index in table] != list(range(count)) or () in tables:
        raise Damaged(run.folder.header_path, "its tables do not hold its points")
    if any(run.plan.points[table[0]].served for table in tables):
        raise Damaged(run.folder.header_path, "a table's baseline has a server")
    unchecked = [curve.name for curve in run.header.curves.values() if not curve.names_its_model]
    return Question(run.plan, tables, extra.train_ms, unchecked)


def search_of(run: Sweep, results: list[PointResult]) -> Search:
    tuning, path = run.header.extra.tuning, run.folder.header_path
    afresh = {*tuning.finals, *tuning.rivals} if tuning else set()
    if tuning is None or not afresh <= set(range(1, len(run.plan.points))):
        raise Damaged(path, "it does not describe its search")
    return Search(
        space=restore_space(tuning, run.header.points[0], run.plan.options, path),
        budget=Budget(tuning.p95_ms, tuning.p99_ms, tuning.starved),
        trials=[result for result in results if result.point - 1 not in afresh],
        finals=[result for result in results if result.point - 1 in tuning.finals],
        is_finished=tuning.is_finished,
        rivals=[result for result in results if result.point - 1 in tuning.rivals],
    )


def _groups_of(run: Sweep, index: int) -> list[GroupId]:
    measured = run.folder.repeats_of(index, run.plan.options.repeats)
    return [GroupId(index, repeat) for repeat in measured]


def _curves_of(run: Sweep, index: int) -> list[Curve | None]:
    """For each process that runs the model, the curve of its device if that is simulated."""
    point = run.plan.points[index]
    return [run.header.curves.get(point.device_of(n)) for n in range(len(point.model_runners))]


def _requests_shown(run: Sweep) -> int:
    wanted = run.plan.options.trace_requests
    if wanted != Options.trace_requests:
        return wanted
    return min(wanted, _TRACE_BUDGET // len(run.plan.points))
