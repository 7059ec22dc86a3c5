"""All that a finding may reason from. A run's remedies are flags, and a recording's are advice."""

from dataclasses import dataclass, field
from functools import cached_property

from bench.analysis.findings.remedy import Adviser, Remedy
from bench.analysis.metrics.workload import Workload
from bench.analysis.profile_result import Profile
from bench.analysis.result import Changes, Finding, IdleSpan, Metrics, SpanShare
from bench.plan.settings import Options, Point

SATURATED = 0.85  # of a host's cores


@dataclass(frozen=True)
class RunEvidence:
    metrics: Metrics
    point: Point
    profile: Profile | None = None
    workloads: list[Workload] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)  # of the repeats
    options: Options = field(default_factory=Options)
    swept: tuple[str, ...] = ()
    is_tuned: bool = False  # then other settings were measured, and no forecast may overrule that

    @cached_property
    def adviser(self) -> Adviser:
        return Adviser(self.metrics, self.point, self.options, self.workloads, self.swept)

    @cached_property
    def remedy(self) -> Remedy | None:
        """The point's one remedy, so that no two findings contradict each other."""
        return None if self.is_tuned else self.adviser.best()

    def may_propose(self, changes: Changes) -> bool:
        return not self.is_tuned and self.adviser.accepts(changes)

    def with_remedy(self, code: str, text: str, otherwise: str = "") -> Finding:
        """`otherwise` is what can be done if no setting helps."""
        if self.remedy:
            return Finding(code, f"{text} {self.remedy.sentence()}", self.remedy.changes)
        if self.is_tuned:
            return Finding(code, text)
        verdict = "No setting would gain much."
        if not self.adviser.can_forecast:
            verdict = "The run is too short to tell which setting would help."
        return Finding(code, f"{text} {verdict} {otherwise}".rstrip())


@dataclass(frozen=True)
class RecordingEvidence:
    metrics: Metrics
    idle_spans: list[IdleSpan]
    device_spans: list[SpanShare] = field(default_factory=list)


Evidence = RunEvidence | RecordingEvidence


def cores_are_full(metrics: Metrics) -> bool:
    return metrics.cpu is not None and metrics.cpu.share >= SATURATED
