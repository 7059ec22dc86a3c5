"""All that a finding may reason from, and the one remedy that the findings of a point share.

A run's remedies are flags, and a recording's are advice.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

from bench.analysis.findings.forecast import Forecaster, Gain
from bench.analysis.metrics.workload import Workload
from bench.analysis.profile_result import Profile
from bench.analysis.read.events import Events
from bench.analysis.read.servers import Servers
from bench.analysis.result import (
    BlockingSpan,
    Changes,
    Finding,
    IdleSpan,
    Metrics,
    SpanShare,
    Times,
)
from bench.plan.changes import apply, as_flags, is_valid
from bench.plan.settings import USUAL_WAIT_MS, Options, Point

WORTH = 1.2  # the least gain that is worth proposing, given how rough a forecast is
LOAD_WORTH = 1.3  # the same for a heavier load, which costs latency or cores
_CLEARLY_BETTER = 1.05  # what a change must gain over a simpler one to be preferred
_SAME_RATE = 0.97
_RATE_COUNTS = 1000  # times as much as p95
_HIGHER_RATE = WORTH * _RATE_COUNTS
_FEWEST_BATCHES = 8
_MOST_CHANGES = 3
NO_SERVER_SETTING = "No setting of the server would raise the rate much, but more load would. "
# For each setting whose effect a forecast may not know, what is said if it might help.
NO_SURE_SETTING = {
    "overlap": "No setting of the server is sure to help: on a CPU, only a run shows what "
    "--overlap True gives. ",
    "cuda_graphs": "No setting of the server is sure to help: for this model, only a run shows "
    "whether --cuda_graphs True works, and what it gives. ",
}
SATURATED = 0.85  # of a host's cores


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    gain: Gain
    changes_server: bool = True
    needs_one_host: bool = False  # which the user may have reason not to want

    def sentence(self) -> str:
        """What to try. A forecast only ranks settings, so the sentence gives no figure."""
        effect = "raise the rate" if self.gain.rate >= WORTH else "lower p95 at the same rate"
        opening = "On one host, try" if self.needs_one_host else "Try"
        return f"{opening} {as_flags(self.changes)}, which should {effect}."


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
    def forecaster(self) -> Forecaster:
        return Forecaster(self.metrics, self.point, self.workloads)

    @property
    def can_forecast(self) -> bool:
        has_batches = (self.metrics.batches or 0) >= _FEWEST_BATCHES
        return self.point.served and bool(self.workloads) and has_batches

    @cached_property
    def remedy(self) -> Remedy | None:
        """The point's one remedy, so that no two findings contradict each other."""
        return _best_remedy(self) if self.can_forecast and not self.is_tuned else None

    @property
    def can_foresee_overlap(self) -> bool:
        """False if overlap is off and the model is on a CPU.

        There the model's thread would share Python's lock and the cores with the agent. What that
        costs depends on the model's operators, and it often undoes the gain.
        """
        return self.point.overlap or all(a.device != "cpu" for a in self.metrics.per_agent or [])

    @property
    def can_foresee_graphs(self) -> bool:
        return bool(self.workloads) and all(workload.graphed for workload in self.workloads)

    @property
    def worth_a_run(self) -> str:
        """A sentence on the setting that might help, though no forecast can tell. Often empty."""
        unknown = [] if self.can_foresee_overlap else ["overlap"]
        if (
            self.metrics.resolved.on_cuda
            and not self.can_foresee_graphs
            and self._launching_is_slow()
        ):
            unknown.append("cuda_graphs")
        for name in unknown:
            if (gain := self.weigh({name: True})) and _score_of(gain) >= WORTH:
                return NO_SURE_SETTING[name]
        return ""

    def _launching_is_slow(self) -> bool:
        """Whether launching the kernels takes so long that the GPU may be waiting for it."""
        size = round(self.metrics.mean_batch or 1)
        curves = [workload.curve for workload in self.workloads]
        return any(each.host_cost_us(size) * WORTH >= each.cost_us(size) for each in curves)

    def accepts(self, changes: Changes) -> bool:
        """Whether the plan and the model allow these changes of the point."""
        if not is_valid(self.point, changes, self.options):
            return False
        largest = self.metrics.resolved.largest_batch or math.inf
        return apply(self.point, changes).batch_limit() <= max(largest, self.point.batch_limit())

    def weigh(self, changes: Changes) -> Gain | None:
        is_known = self.can_forecast and self.accepts(changes)
        return self.forecaster.gain(changes) if is_known else None

    def with_observers(self, count: int) -> Changes:
        """That many, as `world_size` if the sweep has that flag: the two cannot mix."""
        if "world_size" in self.swept:
            return {"world_size": 1 + self.point.agents + count}
        return {"observers": count}

    def more_observers(self) -> Changes:
        return self.with_observers(2 * self.point.observers)

    def may_propose(self, changes: Changes) -> bool:
        return not self.is_tuned and self.accepts(changes)

    def with_remedy(self, code: str, text: str, otherwise: str = "") -> Finding:
        """`otherwise` is what can be done if no setting helps."""
        if self.remedy:
            opening = ""
            if not self.remedy.changes_server:
                opening = self.worth_a_run or NO_SERVER_SETTING
            return Finding(code, f"{text} {opening}{self.remedy.sentence()}", self.remedy.changes)
        if self.is_tuned:
            return Finding(code, text)
        if self.worth_a_run:
            failing = otherwise and f"Failing that, {otherwise[0].lower()}{otherwise[1:]}"
            return Finding(code, f"{text} {self.worth_a_run}{failing}".rstrip())
        verdict = "No setting would gain much."
        if not self.can_forecast:
            verdict = "The run is too short to tell which setting would help."
        return Finding(code, f"{text} {verdict} {otherwise}".rstrip())


@dataclass(frozen=True)
class RecordingEvidence:
    metrics: Metrics
    events: Events
    servers: Servers
    idle_spans: list[IdleSpan]
    device_spans: list[SpanShare]
    blocked_by: BlockingSpan | None = None
    weights_age_s: Times | None = None


Evidence = RunEvidence | RecordingEvidence


def cores_are_full(metrics: Metrics) -> bool:
    return metrics.cpu is not None and metrics.cpu.share >= SATURATED


def _best_remedy(evidence: RunEvidence) -> Remedy | None:
    """The change that helps most: of the server if one does, and else of the load."""
    chosen: Changes = {}
    score = 1.0
    # One change after another, for as long as each adds enough to those before it.
    for _ in range(_MOST_CHANGES):
        steps = _server_changes(evidence, chosen)
        step, step_score = _best_of(evidence, steps, chosen, score * WORTH, _CLEARLY_BETTER)
        if not step:
            break
        chosen, score = chosen | step, step_score
    server_remedy = None
    if chosen:
        leaves_tcp = chosen.get("transport") == "shm" and evidence.point.transport.endswith("tcp")
        server_remedy = Remedy(chosen, evidence.forecaster.gain(chosen), needs_one_host=leaves_tcp)
    if evidence.point.rate or score >= _HIGHER_RATE:
        return server_remedy
    # Observers that ask as fast as they can are after a higher rate, more than a lower p95.
    # Each further step multiplies their latency, so it must gain `WORTH` over a lighter one.
    load, _ = _best_of(evidence, _load_changes(evidence), {}, LOAD_WORTH * _RATE_COUNTS, WORTH)
    return Remedy(load, evidence.forecaster.gain(load), False) if load else server_remedy


def _best_of(
    evidence: RunEvidence, steps: Iterator[Changes], chosen: Changes, least: float, lead: float
) -> tuple[Changes, float]:
    """The best step to add to `chosen`, and its score, which must reach `least`.

    A later step must be `lead` times as good as an earlier one to replace it.
    """
    best: Changes = {}
    best_score = 0.0
    for step in steps:
        gain = None if step.keys() & chosen.keys() else evidence.weigh(chosen | step)
        # With overlap on a GPU, replies also wait for launches, which a replay leaves out.
        is_rough = step.get("overlap") and evidence.metrics.resolved.on_cuda
        if gain and _score_of(gain) >= max(least, best_score * (WORTH if is_rough else lead)):
            best, best_score = step, _score_of(gain)
    return best, best_score


def _server_changes(evidence: RunEvidence, chosen: Changes) -> Iterator[Changes]:
    """Changes of the server to try, the simplest and surest first."""
    point = apply(evidence.point, chosen)
    yield {"batch": True}
    if evidence.metrics.resolved.is_one_host:
        yield {"transport": "shm"}
    elif point.transport.startswith("rpc"):
        yield {"transport": "tcp"}
    if point.batch:
        yield {"max_wait_ms": 0}
        if point.fixed_wait_ms < USUAL_WAIT_MS:
            yield {"max_wait_ms": USUAL_WAIT_MS}
        for size in _batch_limits(evidence, point):
            yield {"max_batch": size}
    else:  # batching alone may wait for batches that never fill
        yield {"batch": True, "max_wait_ms": 0}
    if evidence.can_foresee_graphs:
        yield {"cuda_graphs": True}
    if evidence.can_foresee_overlap:  # last, so that `_best_of` can ask more of it
        yield {"overlap": not point.overlap}


def _batch_limits(evidence: RunEvidence, point: Point) -> list[int]:
    """All, half and a quarter of what can be in flight, and where the device is cheapest."""
    supply, unit, curve = point.supply(), point.states_per_request, evidence.workloads[0].curve
    sizes = [supply, supply // 2, supply // 4]
    if known := [size for size in curve.sizes if size < supply]:
        sizes.append(min(known, key=curve.state_cost_us))
    whole = dict.fromkeys(max(size // unit, 1) * unit for size in sizes)
    return [size for size in whole if size != point.batch_limit()]


def _load_changes(evidence: RunEvidence) -> Iterator[Changes]:
    """Heavier loads to try, the lightest first."""
    if evidence.point.is_emulated:  # more games are more workers, and need no more processes
        yield {"in_flight": evidence.point.in_flight * 2}
        return
    yield evidence.more_observers()
    for times in (4, 16):
        yield {"in_flight": evidence.point.in_flight * times}


def _score_of(gain: Gain) -> float:
    """A score for ranking changes. A higher rate counts before a lower p95."""
    if gain.rate >= WORTH:
        return gain.rate * _RATE_COUNTS
    return gain.p95 if gain.rate >= _SAME_RATE else 0
