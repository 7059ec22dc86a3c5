"""The verdict of `tune`, from its trials and from the fresh repeats that followed them."""

from dataclasses import asdict, dataclass, field

from msgspec import Struct, structs

from bench.analysis.result import ControlMetrics, PointResult
from bench.analysis.units import duration, number, percent
from bench.analysis.verdicts import tuned_reasons as reasons
from bench.analysis.verdicts import tuned_rivals, tuned_robots
from bench.analysis.verdicts.ranking import Budget
from bench.plan.changes import flags_of
from bench.plan.search_space import DEFAULT_SERVER, Space
from bench.plan.server import server_lines
from bench.plan.settings import Point
from bench.store.codec import JsonObject
from bench.store.curve import Curve

Interval = tuple[float, float] | None


class Row(Struct, frozen=True, kw_only=True):
    """A trial, or the fresh repeats of a trial's setting."""

    point: int
    trial: int  # the point of the trial that had this setting
    repeats: int
    states_per_s: float
    states_per_s_interval: Interval  # with a learner, of `trained_per_s`
    p95_s: float
    p95_interval_s: Interval
    p99_s: float
    mean_batch: float | None
    outcome: str  # kept, over, overloaded, emulation late or invalid
    misses: int  # the repeats that were over the budget
    trained_per_s: float | None = None
    lag: float | None = None  # the mean
    control: ControlMetrics | None = None
    rival: str | None = None  # what it stands for, if the best setting is compared with it

    @property
    def rate(self) -> float:
        return self.trained_per_s or self.states_per_s


class Tuned(Struct, frozen=True, kw_only=True):
    met: bool
    text: str
    why: str  # what limits the best setting, or why it misses the budget
    cautions: list[str]
    best: JsonObject
    best_flags: str
    best_point: int
    server_lines: str | None  # the code that starts a server with it, unless it has none
    states_per_s: float
    p95_s: float
    p99_s: float
    gain: float | None  # in the rate, over the starting setting
    gain_interval: Interval
    gain_over_default: float | None  # the same, over a `bench.Server` with no settings
    gain_over_default_interval: Interval
    budget_s: dict[str, float]
    trials: int
    rows: list[Row]  # one for each trial
    finals: list[Row]  # the fresh repeats; the first are the starting setting's
    rivals: list[Row]  # measured beside those, for comparison
    robots: int | None = None  # the most that keep the budget, if any do


@dataclass(frozen=True)
class Search:
    """What `tune` has measured so far."""

    space: Space
    budget: Budget
    trials: list[PointResult]
    finals: list[PointResult]
    is_finished: bool = False
    rivals: list[PointResult] = field(default_factory=list)

    def measured_afresh(self, point: Point) -> PointResult | None:
        return next((each for each in self.finals + self.rivals if each.settings == point), None)

    def rivals_of(self, best: PointResult) -> dict[str, PointResult]:
        wanted = self.space.rivals(best.settings, best.resolved.parameters)
        found = {name: self.measured_afresh(point) for name, point in wanted.items()}
        return {name: result for name, result in found.items() if result}

    def is_kept(self, final: PointResult) -> bool:
        return self.budget.is_kept(final, self.space.options.repeats)

    def best(self) -> PointResult:
        """The best of the fresh repeats, or until those are done, the best trial."""
        if not (self.is_finished and self.finals):
            return max(self.trials, key=self.budget.rank)
        allowed = [each for each in self.rivals if self.space.holds(each.settings)]
        if kept := [each for each in self.finals + allowed if self.is_kept(each)]:
            return max(kept, key=self.budget.rank)
        whole = [final for final in self.finals if final.repeats >= self.space.options.repeats]
        if not self.budget.has_limits:
            return max(whole or self.finals, key=self.budget.rank)
        return min(
            whole or self.finals, key=lambda f: (-self.budget.is_steady(f), self.budget.use(f))
        )


def judge(search: Search, curve: Curve | None = None, config: str | None = None) -> Tuned:
    """Judge a search of at least one trial. `curve` and `config` are the best setting's."""
    best, latency = search.best(), search.best().observer_latency
    met = search.is_finished and search.is_kept(best)
    start = search.finals[0] if search.is_finished and search.finals and not best.control else None
    rivals = search.rivals_of(best) if start else {}
    gain, over_default = (tuned_rivals.gain(best, r) for r in (start, rivals.get(DEFAULT_SERVER)))
    against = tuned_rivals.compared(best, start, rivals, search.budget) if start else []
    is_kept = met if search.is_finished else search.budget.seems_kept(best)
    if best.control:
        why = tuned_robots.what_limits(best, search.trials + search.finals, search.budget, is_kept)
    elif is_kept:
        why = reasons.what_limits(best, search.trials, search.budget, search.space)
    else:
        why = reasons.why_it_misses(best, search.budget, search.space, curve)
    cautions = reasons.cautions(best, search.trials, search.budget, search.space)
    lines = server_lines(best.settings, search.space.options, best.resolved.is_one_host, config)
    return Tuned(
        met=met,
        robots=best.settings.robots if met and best.control else None,
        text=" ".join([_verdict(search, best, met), *against]),
        why=why,
        cautions=[caution for caution in cautions if caution != why],
        best=asdict(best.settings),
        best_flags=flags_of(best.settings, search.space.options),
        best_point=best.point,
        server_lines=lines if best.settings.served and (is_kept or not best.control) else None,
        states_per_s=best.states_per_s,
        p95_s=latency.p95,
        p99_s=latency.p99,
        gain=gain.value if gain else None,
        gain_interval=gain.bounds if gain else None,
        gain_over_default=over_default.value if over_default else None,
        gain_over_default_interval=over_default.bounds if over_default else None,
        budget_s=search.budget.limits_s,
        trials=len(search.trials),
        rows=[_row(search, each, search.budget.seems_kept(each)) for each in search.trials],
        finals=[_row(search, each, search.is_kept(each)) for each in search.finals],
        rivals=[
            structs.replace(_row(search, each, search.budget.seems_kept(each)), rival=name)
            for name, each in rivals.items()
        ],
    )


def _verdict(search: Search, best: PointResult, met: bool) -> str:
    budget, latency = search.budget, best.observer_latency
    figures = f"{number(best.rate)} {best.rate_unit} at a p95 of {duration(latency.p95)}"
    if budget.p99_ms:
        figures += f" and a p99 of {duration(latency.p99)}"
    if best.learner and search.is_finished:
        figures += f", with a mean policy lag of {best.learner.lag.mean:.1f}"
    if best.emulation:
        figures += f", for {best.emulation.workers:,} emulated worker(s)"
    if best.control:
        worst = percent(best.control.worst_starved_share)
        figures += f", for {best.control.robots:,} robot(s) of which the worst starved for {worst}"
    if not search.is_finished:
        return (
            f"The search did not finish. Its best trial so far gave {figures}, which no fresh "
            "repeats have confirmed."
        )
    if best.control:
        return tuned_robots.verdict(best, list(filter(search.is_kept, search.finals)), budget, met)
    kept_in = f"{best.repeats - budget.misses(best)} of {best.repeats} fresh repeats"
    if met and budget.limits_s:
        return f"The budget of {budget.describe()} is kept, in {kept_in}: {figures}."
    if met:
        return f"The best setting gives {figures}."
    if not budget.limits_s:
        return f"No setting that was tried keeps up with the load. The nearest gives {figures}."
    within = f" It was within the budget in {kept_in}." if budget.is_steady(best) else ""
    opening = f"No setting that was tried keeps the budget of {budget.describe()}"
    if any(budget.seems_kept(trial) for trial in search.trials):
        opening = f"No setting kept the budget of {budget.describe()} when it was measured afresh"
    return f"{opening}. The nearest gives {figures}.{within}"


def _row(search: Search, result: PointResult, is_kept: bool) -> Row:
    outcome = "kept" if is_kept else "over"
    if not search.budget.is_steady(result):
        outcome = "overloaded" if result.finding("overloaded") else "emulation late"
        outcome = "overloaded" if result.control else outcome
        outcome = "invalid" if result.invalid else outcome
    same = (each.point for each in search.trials if each.settings == result.settings)
    return Row(
        point=result.point,
        control=result.control,
        trial=next(same, result.point),
        repeats=result.repeats,
        states_per_s=result.states_per_s,
        states_per_s_interval=result.per_repeat.rate.interval,
        p95_s=result.observer_latency.p95,
        p95_interval_s=result.per_repeat.observer_p95_s.interval,
        p99_s=result.observer_latency.p99,
        mean_batch=result.mean_batch,
        outcome=outcome,
        misses=search.budget.misses(result),
        trained_per_s=result.learner.trained_per_s if result.learner else None,
        lag=result.learner.lag.mean if result.learner else None,
    )
