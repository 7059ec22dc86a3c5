"""One table of `advise`: its rows, which of them to repeat, and the reasons printed below it."""

import math
from statistics import geometric_mean

from msgspec import Struct

from bench.analysis.findings.evidence import cores_are_full
from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.statistics import ratio
from bench.analysis.units import duration, number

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
            wait = f"wait {point.fixed_wait_ms:g} ms" if point.fixed_wait_ms else "no wait"
            wait = "auto wait" if point.max_wait_ms == "auto" else wait
            parts = [f"{point.transport} server", "overlap" if point.overlap else wait]
            changes.append("add a server")
        if self._has_more_games(result):
            parts.append(f"{point.in_flight} games")
            changes.append("interleave games")
        if point.cuda_graphs:
            parts.append("graphs")
        return ", ".join(parts), "both" if len(changes) > 1 else "".join(changes) or "nothing"


def why(rows: Rows) -> str:
    baseline, server = rows.baseline, rows.best_of(rows.servers)
    stages = server.stages_s.means()
    own_s, total_s = baseline.stages_s.means()["forward"], sum(stages.values())
    text = (
        f"A worker's own model call takes {duration(own_s)}. A request to the best server takes "
        f"{duration(total_s)}: {duration(stages['forward'])} in the model, on batches of "
        f"{number(server.mean_batch)}, {duration(stages['queue'])} queueing and "
        f"{duration(total_s - stages['forward'] - stages['queue'])} in transit and copies "
        f"(p95 {duration(server.observer_latency.p95)} in all)."
    )
    point = baseline.settings
    if point.in_flight == 1 and point.batch and (point.max_batch or math.inf) >= point.supply():
        text += (
            f" Each worker blocks on its request, so no batch can hold more than "
            f"{point.supply():,} state(s), however many the device could take."
        )
    if baseline.cpu and (cores_are_full(baseline) or cores_are_full(server)):
        text += (
            f" The {baseline.cpu.cores:g} cores were full, so these times include waiting "
            "for one, and more cores may change the verdict."
        )
    return text


def ceiling(rows: Rows) -> float | None:
    """The states/s of workers that only think. None if they do not think."""
    point, cpu = rows.baseline.settings, rows.baseline.cpu
    if not (point.thinks or point.worker or point.env):
        return None
    at_once = float(point.observers)
    if cpu and not point.worker and (point.env or point.think == "spin"):
        at_once = min(at_once, cpu.cores * len(rows.baseline.resolved.hosts))
    rates = [
        at_once / r.think_s.mean * r.states_per_s / r.requests_per_s
        for r in rows.results
        if r.think_s.mean
    ]
    fastest = max(row.states_per_s for row in rows.by_point.values())
    if rates and rates[0] >= fastest:
        return rates[0]
    # A row beat the baseline's figure, so the baseline's thinking included waits for a core.
    return max([*rates, fastest])


def assumed(rows: Rows, ceiling_per_s: float | None, unchecked_curves: list[str]) -> str:
    text = (
        "The workers do no work between requests, so free inference would have no ceiling. "
        "Think time decides the answer: give yours with --think_ms, --env or --worker."
    )
    if ceiling_per_s:
        baseline, point = rows.baseline, rows.baseline.settings
        sources = [f"--think_ms {point.think_ms:g} ({point.think})"] if point.think_ms else []
        sources += [name.rpartition("/")[2] for name in (point.worker, point.env) if name]
        sources += [point.think_from] if point.think_from else []
        times = ceiling_per_s / rows.by_point[baseline.point].states_per_s
        text = (
            f"Think time comes from {' and '.join(sources)}, and measured "
            f"{duration(baseline.think_s.mean)} a request with any wait for a core. Free inference "
            f"would give about {number(ceiling_per_s)} states/s, {number(times)} times the "
            "baseline."
        )
    for name in unchecked_curves:
        text += f" The curve of {name} names no model, so advise could not check that it is yours."
    return text


def break_even(rows: Rows) -> tuple[float, float]:
    """The longest that a device may take for a batch if a server is to pay, and that batch's size.

    The limit comes from servers that fill their batches, where the device's time adds to the rest.
    """
    base_rate = rows.by_point[rows.baseline.point].states_per_s

    def allowed(server: PointResult) -> tuple[float, float]:
        batch, rate = server.mean_batch or 1, rows.by_point[server.point].states_per_s
        slack_s = batch * server.settings.agents * (1 / base_rate - 1 / rate)
        return server.stages_s.means()["forward"] + slack_s, batch

    in_turn = [r for r in rows.servers if r.settings.fixed_wait_ms and not r.settings.overlap]
    return max(map(allowed, in_turn or rows.servers))


def not_measured(rows: Rows, has_several_tables: bool, train_ms: float) -> list[str]:
    base, left = rows.baseline.settings, []
    if simulated_devices(rows.results):
        left.append("a real device")
    elif not any(result.resolved.on_cuda for result in rows.results):
        left.append("a GPU (try --device sim:FILE)")
    if len({result.settings.in_flight for result in rows.results}) == 1:
        why_not = "your worker's loop blocks" if base.worker else "they would pass a limit"
        left.append(f"several games a worker ({why_not})")
    left.append("training on the same device" if train_ms else "training (give --train_ms)")
    if not has_several_tables:
        left.append("other numbers of workers (give --observers 2,8,32)")
    if any(result.resolved.on_cuda for result in rows.results):
        left.append(f"workers on {'their CPUs' if base.device_of(0) != 'cpu' else 'the GPU'}")
    return left
