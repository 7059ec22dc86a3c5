"""All that a finding may reason from. A run's remedies are flags, and a recording's are advice."""

from dataclasses import dataclass

from bench.analysis.result import IdleSpan, Metrics, Profile
from bench.plan.settings import Point

SATURATED = 0.85  # of a host's cores


@dataclass(frozen=True)
class RunEvidence:
    metrics: Metrics
    point: Point
    profile: Profile | None = None


@dataclass(frozen=True)
class RecordingEvidence:
    metrics: Metrics
    idle_spans: list[IdleSpan]


Evidence = RunEvidence | RecordingEvidence


def cores_are_full(metrics: Metrics) -> bool:
    return metrics.cpu is not None and metrics.cpu.share >= SATURATED
