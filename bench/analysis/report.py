"""A finished analysis, of each kind. `output` turns one into text, JSON, a trace and a page."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from bench.analysis.metrics.spans import Spans
from bench.analysis.read.recording_files import Ending
from bench.analysis.read.saved_run import SavedRun
from bench.analysis.result import PointResult, RecordingResult, Result
from bench.analysis.verdicts.advice import Advice
from bench.analysis.verdicts.compare import Comparison
from bench.analysis.verdicts.forward import ForwardVerdict
from bench.analysis.verdicts.tuned import Tuned
from bench.analysis.view import View
from bench.store.curve import Curve
from bench.store.headers import ForwardHeader, SweepHeader


@dataclass(frozen=True, kw_only=True)
class ResultsReport:
    """What a run and a recording have in common."""

    started: str
    results: Sequence[Result]
    views: list[View]  # one for each result
    profiles: list[View] = field(default_factory=list)
    swept: tuple[str, ...] = ()
    repeats: int = 1


@dataclass(frozen=True, kw_only=True)
class SweepReport(ResultsReport):
    run: SavedRun[SweepHeader]
    results: list[PointResult]
    complete: bool


@dataclass(frozen=True, kw_only=True)
class AdviceReport(SweepReport):
    advice: Advice | None  # None while too little has been measured


@dataclass(frozen=True, kw_only=True)
class TuneReport(SweepReport):
    tuned: Tuned | None  # None before the first trial
    best_path: Path | None = None  # for the best setting's YAML


class RecordingSummary(Struct, frozen=True, kw_only=True):
    host: str
    pid: int
    name: str
    events: int
    dropped: int
    clock: Literal["corrected", "uncorrected"]
    ending: Ending


class TraceSummary(Struct, frozen=True, kw_only=True):
    """A trace of torch.profiler."""

    file: str
    process: str
    devices: list[str]
    events: int


@dataclass(frozen=True, kw_only=True)
class RecordingReport(ResultsReport):
    """The report on a user's own program. The nth profiler trace is the nth result's `profile`."""

    results: list[RecordingResult]
    skip: int
    recordings: list[RecordingSummary]
    profiler_traces: list[TraceSummary]
    spans: Spans | None


@dataclass(frozen=True, kw_only=True)
class ForwardReport:
    run: SavedRun[ForwardHeader]
    complete: bool
    device: str
    device_name: str
    verdict: ForwardVerdict
    curve: Curve


@dataclass(frozen=True)
class ComparisonReport:
    folder: Path
    comparison: Comparison


Report = SweepReport | RecordingReport | ForwardReport | ComparisonReport
