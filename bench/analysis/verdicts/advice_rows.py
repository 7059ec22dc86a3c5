"""One table of `advise`: its rows, and which of them are worth another repeat."""

from statistics import geometric_mean

from msgspec import Struct

from bench.analysis.result import PointResult
from bench.analysis.statistics import ratio

FEWEST_REPEATS = 3
_CLEAR_GAP = 2  # times slower than the best of its kind


class Row(Struct, frozen=True, kw_only=True):
    point: int
    setup: str
    states_per_s: float
    ratio: float  # to the baseline
    interval: tuple[float, float] | None
    mean_batch: float | None
    change: str  # what the user would have to change
    repeats: int
    loop_ratio: float | None  # with --train_ms: the ratio of the whole loop

    @property
    def is_settled(self) -> bool:
        """Whether it is clearly faster than the baseline, or clearly slower."""
        if self.repeats < FEWEST_REPEATS or not self.interval:
            return False
        return not self.interval[0] <= 1 <= self.interval[1]


class Rows:
    """`results` are those of one table, and the first is its baseline."""

    def __init__(self, results: list[PointResult], train_ms: float = 0) -> None:
        self.results, self.baseline, self._train_s = results, results[0], train_ms / 1e3
        # The servers that need no change to the workers.
        self.servers = [r for r in results if r.settings.served and not self._has_more_games(r)]
        self.by_point = {result.point: self._row(result) for result in results}

    def best_of(self, results: list[PointResult]) -> PointResult:
        return max(results, key=lambda result: self.by_point[result.point].ratio)

    def worth_repeating(self) -> list[int]:
        """The points whose next repeat could change the advice.

        Every row that could be the best, or could turn the verdict, gets a second. After that only
        the best server, the best row and the baseline go on, until it is clear how they compare.
        """
        rows, wanted = self.by_point, set()
        for kind in filter(None, (self.servers, self.results)):
            best = rows[self.best_of(kind).point]
            if best.point != self.baseline.point and not best.is_settled:
                wanted |= {best.point, self.baseline.point}
            if kind is self.servers and best.ratio >= _CLEAR_GAP:
                continue  # a server pays, whichever of them is the best
            for row in (rows[result.point] for result in kind):
                if row.repeats < 2 and row.ratio * _CLEAR_GAP > best.ratio:
                    wanted.add(row.point)
        if rows[self.baseline.point].repeats < FEWEST_REPEATS:
            wanted.add(self.baseline.point)
        return sorted(wanted)

    def _has_more_games(self, result: PointResult) -> bool:
        return result.settings.in_flight != self.baseline.settings.in_flight

    def _row(self, result: PointResult) -> Row:
        rates, base_rates = (r.per_repeat.states_per_s.values for r in (result, self.baseline))
        # The best of several servers is judged, so their intervals must hold together.
        estimate = ratio(rates, base_rates, max(len(self.servers), 1))
        rate, base_rate = geometric_mean(rates), geometric_mean(base_rates)
        setup, change = self._describe(result)
        loop_ratio = (1 / base_rate + self._train_s) / (1 / rate + self._train_s)
        return Row(
            point=result.point,
            setup=setup,
            states_per_s=rate,
            ratio=estimate.value,
            interval=None if result is self.baseline else estimate.bounds,
            mean_batch=result.mean_batch,
            change=change,
            repeats=len(rates),
            loop_ratio=loop_ratio if self._train_s else None,
        )

    def _describe(self, result: PointResult) -> tuple[str, str]:
        point = result.settings
        if point.observers != self.baseline.settings.observers:
            return (
                f"in one process ({result.resolved.device}), {point.in_flight} games",
                "vectorise",
            )
        parts, changes = [f"in each worker ({result.resolved.device})"], []
        if point.served:
            wait = f"wait {point.max_wait_ms:g} ms" if point.max_wait_ms else "no wait"
            parts = [f"{point.transport} server", "overlap" if point.overlap else wait]
            changes.append("add a server")
        if self._has_more_games(result):
            parts.append(f"{point.in_flight} games")
            changes.append("interleave games")
        if point.cuda_graphs:
            parts.append("graphs")
        return ", ".join(parts), "both" if len(changes) > 1 else "".join(changes) or "nothing"
