"""Choose the change that helps a point most: of the server if one does, and else of the load."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from bench.analysis.findings.forecast import Forecaster, Gain
from bench.analysis.metrics.workload import Workload
from bench.analysis.result import Changes, Metrics
from bench.plan.changes import apply, as_flags, is_valid
from bench.plan.settings import Options, Point

WORTH = 1.2  # the least gain that is worth proposing, given how rough a forecast is
_CLEARLY_BETTER = 1.05  # what a change must gain over a simpler one to be preferred
_SAME_RATE = 0.97
_RATE_COUNTS = 1000  # times as much as p95
_HIGHER_RATE = WORTH * _RATE_COUNTS
_FEWEST_BATCHES = 8
_MOST_CHANGES = 3


@dataclass(frozen=True)
class Remedy:
    changes: Changes
    gain: Gain
    is_of_the_server: bool = True

    def sentence(self) -> str:
        """What to try. A forecast only ranks settings, so the sentence gives no figure."""
        effect = "raise the rate" if self.gain.rate >= WORTH else "lower p95 at the same rate"
        text = f"Try {as_flags(self.changes)}, which should {effect}."
        if self.is_of_the_server:
            return text
        return f"No setting of the server would raise the rate much. {text}"


def score_of(gain: Gain) -> float:
    """A score for ranking changes. A higher rate counts before a lower p95."""
    if gain.rate >= WORTH:
        return gain.rate * _RATE_COUNTS
    return gain.p95 if gain.rate >= _SAME_RATE else 0


class Adviser:
    """Proposes only changes that the plan and the model accept for this point."""

    def __init__(
        self,
        metrics: Metrics,
        point: Point,
        options: Options,
        workloads: list[Workload],
        swept: tuple[str, ...],
    ) -> None:
        self._metrics, self._point, self._options = metrics, point, options
        self._workloads, self._swept = workloads, swept
        self.can_forecast = point.served and bool(workloads) and metrics.batches >= _FEWEST_BATCHES
        self._forecaster = Forecaster(metrics, point, workloads)

    def accepts(self, changes: Changes) -> bool:
        if not is_valid(self._point, changes, self._options):
            return False
        largest = self._metrics.resolved.largest_batch or math.inf
        return apply(self._point, changes).batch_limit() <= max(largest, self._point.batch_limit())

    def weigh(self, changes: Changes) -> Gain | None:
        is_known = self.can_forecast and self.accepts(changes)
        return self._forecaster.gain(changes) if is_known else None

    def best(self) -> Remedy | None:
        if not self.can_forecast:
            return None
        chosen: Changes = {}
        score = 1.0
        # One change after another, for as long as each adds enough to those before it.
        for _ in range(_MOST_CHANGES):
            steps = self._server_changes(chosen)
            step, step_score = self._best_of(steps, chosen, score * WORTH, _CLEARLY_BETTER)
            if not step:
                break
            chosen, score = chosen | step, step_score
        of_the_server = Remedy(chosen, self._forecaster.gain(chosen)) if chosen else None
        if self._point.rate or score >= _HIGHER_RATE:
            return of_the_server
        # Observers that ask as fast as they can are after a higher rate, more than a lower p95.
        # Each further step multiplies their latency, so it must be worth as much as the first.
        load, _ = self._best_of(self._load_changes(), {}, _HIGHER_RATE, WORTH)
        return Remedy(load, self._forecaster.gain(load), False) if load else of_the_server

    def more_observers(self) -> Changes:
        """Twice the observers, as `world_size` if the sweep has that flag: the two cannot mix."""
        point = self._point
        if "world_size" in self._swept:
            return {"world_size": point.world_size + point.observers}
        return {"observers": point.observers * 2}

    def _best_of(
        self, steps: Iterator[Changes], chosen: Changes, least: float, lead: float
    ) -> tuple[Changes, float]:
        """The best step to add to `chosen`, and its score, which must reach `least`.

        A later step must be `lead` times as good as an earlier one to replace it.
        """
        best: Changes = {}
        best_score = 0.0
        for step in steps:
            gain = None if step.keys() & chosen.keys() else self.weigh(chosen | step)
            if gain and score_of(gain) >= max(least, best_score * lead):
                best, best_score = step, score_of(gain)
        return best, best_score

    def _server_changes(self, chosen: Changes) -> Iterator[Changes]:
        """Changes of the server to try, the simplest and surest first."""
        point = apply(self._point, chosen)
        yield {"batch": True}
        if len(self._metrics.resolved.hosts) == 1:
            yield {"transport": "shm"}
        elif point.transport.startswith("rpc"):
            yield {"transport": "tcp"}
        if point.batch:
            yield {"max_wait_ms": 0}
            if point.max_wait_ms < Point.max_wait_ms:
                yield {"max_wait_ms": Point.max_wait_ms}
            for size in self._batch_limits(point):
                yield {"max_batch": size}
        else:  # batching alone may wait for batches that never fill
            yield {"batch": True, "max_wait_ms": 0}
        yield {"overlap": not point.overlap}

    def _batch_limits(self, point: Point) -> list[int]:
        """All, half and a quarter of what can be in flight, and where the device is cheapest."""
        supply, unit, curve = point.supply(), point.states_per_request, self._workloads[0].curve
        sizes = [supply, supply // 2, supply // 4]
        if known := [size for size in curve.sizes if size < supply]:
            sizes.append(min(known, key=curve.state_cost_us))
        whole = dict.fromkeys(max(size // unit, 1) * unit for size in sizes)
        return [size for size in whole if size != point.batch_limit()]

    def _load_changes(self) -> Iterator[Changes]:
        """Heavier loads to try, the lightest first."""
        if self._point.is_emulated:  # more games are more workers, and need no more processes
            yield {"in_flight": self._point.in_flight * 2}
            return
        yield self.more_observers()
        for times in (4, 16):
            yield {"in_flight": self._point.in_flight * times}
