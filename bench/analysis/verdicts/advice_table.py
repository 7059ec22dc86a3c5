"""One table of `advise`: its rows, which of them it recommends, and which to repeat."""

import math
from statistics import geometric_mean

from msgspec import Struct

from bench.analysis.result import PointResult
from bench.analysis.statistics import Estimate, ratio
from bench.analysis.verdicts.pairs import AS_FAST, NO_MATTER, is_no_slower

FEWEST_REPEATS = 3
_CLEAR_GAP = 2  # times slower than the best of its kind
SERVER, VECTORISE, INTERLEAVE = "add a server", "vectorise", "interleave games"
TAKE_TURNS, STOP_TURNS, FEWER_WORKERS = "take turns", "train while playing", "fewer workers"
# How much work each change is. Less lag, or fewer workers, is a gain at the same rate.
_EFFORT = {TAKE_TURNS: -1, FEWER_WORKERS: -1, SERVER: 2, STOP_TURNS: 3, VECTORISE: 4, INTERLEAVE: 5}


class Row(Struct, frozen=True, kw_only=True):
    point: int
    setup: str
    states_per_s: float
    ratio: float  # to the baseline; with a learner, of the states that are trained on
    interval: tuple[float, float] | None
    mean_batch: float | None
    change: str  # what the user would have to change
    repeats: int
    loop_ratio: float | None  # with --train_ms alone: the ratio of the whole loop
    trained_per_s: float | None = None
    lag: float | None = None  # the mean

    @property
    def rate(self) -> float:
        return self.trained_per_s or self.states_per_s

    @property
    def is_like_baseline(self) -> bool:
        low, high = self.interval or (0, math.inf)
        return low >= 1 / NO_MATTER and high <= NO_MATTER and AS_FAST <= self.ratio <= 1 / AS_FAST

    @property
    def is_decided(self) -> bool:
        """Whether it is clearly faster than the baseline, clearly slower, or clearly alike."""
        low, high = self.interval or (0, math.inf)
        return self.is_like_baseline or not low <= 1 <= high

    @property
    def outcome(self) -> str:
        """What a server does, if this is its row."""
        if self.is_like_baseline:
            return "does not matter"
        if not self.is_decided:
            return "is undecided"
        if self.ratio > 1:
            return "pays" if self.ratio > 1 / AS_FAST else "gains little"
        return "does not pay"

    @property
    def estimate(self) -> Estimate:
        return Estimate(self.ratio, self.interval)


class Rows:
    """`results` are those of one table, and the first is its baseline."""

    def __init__(self, results: list[PointResult], train_ms: float = 0) -> None:
        self.results, self.baseline, self._train_s = results, results[0], train_ms / 1e3
        self.servers = self.with_changes(SERVER)  # which need no change to the workers
        self.by_point = {result.point: self._row(result) for result in results}

    def changes_of(self, result: PointResult) -> list[str]:
        """What the user would have to change, to get from the baseline to that row."""
        point, base = result.settings, self.baseline.settings
        has_more_games, has_fewer = (
            point.in_flight > base.in_flight,
            point.observers < base.observers,
        )
        found = {
            SERVER: point.served,
            VECTORISE: has_more_games and has_fewer,
            INTERLEAVE: has_more_games and not has_fewer,
            FEWER_WORKERS: has_fewer and not has_more_games,
            TAKE_TURNS: point.takes_turns and not base.takes_turns,
            STOP_TURNS: base.takes_turns and not point.takes_turns,
        }
        return [change for change, applies in found.items() if applies]

    def with_changes(self, *changes: str) -> list[PointResult]:
        return [result for result in self.results if self.changes_of(result) == list(changes)]

    def best_of(self, results: list[PointResult]) -> PointResult:
        """The fastest. An RPC server must be clearly so, since `bench.Server` offers none."""

        def merit(result: PointResult) -> float:
            is_rpc = result.settings.transport.startswith("rpc")
            return self.by_point[result.point].ratio * (AS_FAST if is_rpc else 1)

        return max(results, key=merit)

    def recommended(self) -> PointResult:
        """The least change that is about as fast as any."""
        trusted = [result for result in self.results if not result.has_wrong_curve]
        least = AS_FAST * max(self.by_point[result.point].ratio for result in trusted)
        near = [result for result in trusted if self.by_point[result.point].ratio >= least]
        easiest = min(map(self.effort_of, near))
        return self.best_of([result for result in near if self.effort_of(result) == easiest])

    def effort_of(self, result: PointResult) -> int:
        return sum(_EFFORT[change] for change in self.changes_of(result))

    def is_clear(self, result: PointResult) -> bool:
        """Whether it can be judged. A change that is a gain by itself must only be no slower."""
        row = self.by_point[result.point]
        return is_no_slower(row.estimate) if self.effort_of(result) < 0 else row.is_decided

    def training_pairs(self) -> dict[str, tuple[PointResult, PointResult]]:
        """For each change of the training, its row and the one that lacks only that change.

        They have a server if the recommended row does.
        """
        served = [SERVER] if self.recommended().settings.served else []
        plain = [
            r for r in self.with_changes(*served) if not served or r.settings.max_wait_ms == "auto"
        ]
        return {
            change: pair
            for change in (FEWER_WORKERS, TAKE_TURNS, STOP_TURNS)
            for pair in zip(self.with_changes(*served, change), plain)
        }

    def worth_repeating(self) -> list[int]:
        """The points whose next repeat could change the advice.

        Every row that could be the best, or could turn the verdict, gets a second. After that only
        the best server, the recommended row and the baseline go on, until it is clear how they
        compare. Any other row that the headline quotes gets three.
        """
        rows, wanted = self.by_point, set()
        for kind in filter(None, (self.servers, self.results)):
            best = rows[self.best_of(kind).point]
            judged = self.best_of(kind) if kind is self.servers else self.recommended()
            is_settled = judged.repeats >= FEWEST_REPEATS and self.is_clear(judged)
            if judged is not self.baseline and not is_settled:
                wanted |= {judged.point, self.baseline.point}
            if kind is self.servers and best.ratio >= _CLEAR_GAP:
                kind = []  # a server pays, whichever of them is the best
            for result in [*kind, *self.with_changes(VECTORISE)]:
                row = rows[result.point]
                if row.repeats < 2 and row.ratio * _CLEAR_GAP > best.ratio:
                    wanted.add(row.point)
        quoted = [self.baseline, *(r for pair in self.training_pairs().values() for r in pair)]
        fastest_server = max((rows[each.point].ratio for each in self.servers), default=math.inf)
        quoted += [r for r in self.with_changes(VECTORISE) if rows[r.point].ratio > fastest_server]
        wanted |= {result.point for result in quoted if result.repeats < FEWEST_REPEATS}
        return sorted(wanted)

    def _row(self, result: PointResult) -> Row:
        rates, base_rates = (r.per_repeat.rate.values for r in (result, self.baseline))
        # The best of several servers is judged, so their intervals must hold together.
        estimate = ratio(rates, base_rates, max(len(self.servers), 1))
        rate, base_rate = geometric_mean(rates), geometric_mean(base_rates)
        changes = self.changes_of(result)
        words = ", ".join(changes).replace(f"{SERVER}, ", "server, ")
        loop_ratio = (1 / base_rate + self._train_s) / (1 / rate + self._train_s)
        return Row(
            point=result.point,
            setup=_describe(result, changes),
            states_per_s=geometric_mean(result.per_repeat.states_per_s.values),
            ratio=estimate.value,
            interval=None if result is self.baseline else estimate.bounds,
            mean_batch=result.mean_batch,
            change="both" if changes == [SERVER, INTERLEAVE] else words or "nothing",
            repeats=len(rates),
            loop_ratio=loop_ratio if self._train_s else None,
            trained_per_s=rate if result.learner else None,
            lag=result.learner.lag.mean if result.learner else None,
        )


def _describe(result: PointResult, changes: list[str]) -> str:
    point = result.settings
    where = "one process" if VECTORISE in changes else "each worker"
    parts = [f"in {where} ({result.resolved.device})"]
    if point.served:
        wait = f"wait {point.fixed_wait_ms:g} ms" if point.fixed_wait_ms else "no wait"
        wait = "auto wait" if point.max_wait_ms == "auto" else wait
        parts = [f"{point.transport} server", "overlap" if point.overlap else wait]
    details = {
        VECTORISE: f"{point.in_flight} games",
        INTERLEAVE: f"{point.in_flight} games",
        FEWER_WORKERS: f"{point.observers} worker(s)",
        TAKE_TURNS: "in turns",
        STOP_TURNS: "no turns",
    }
    parts += [details[change] for change in changes if change in details]
    return ", ".join([*parts, "graphs"] if point.cuda_graphs else parts)
