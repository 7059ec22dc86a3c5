"""Should I build a server? The verdict and its reasons, from the results that `advise` measured."""

import json
import math
import shlex
from dataclasses import asdict, replace
from statistics import geometric_mean
from typing import Literal

from msgspec import Struct

from bench.analysis.findings.evidence import cores_are_full
from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.statistics import ratio
from bench.analysis.units import duration, number
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.plan.values import to_text

Verdict = Literal["server", "local", "tie"]


class Row(Struct, frozen=True, kw_only=True):
    point: int
    setup: str
    states_per_s: float
    ratio: float  # to the baseline
    interval: tuple[float, float] | None
    mean_batch: float | None
    change: str  # what the user would have to change


class Advice(Struct, frozen=True, kw_only=True):
    verdict: Verdict
    text: str
    caution: str | None
    rows: list[Row]
    why: str
    assumed: str
    ceiling_states_per_s: float | None
    ceiling_ratio: float | None
    not_measured: list[str]
    best: int  # a point's number
    best_flags: str


def advise(plan: Plan, results: list[PointResult]) -> Advice | None:
    """None until the baseline and one server for the workers as they are have been measured."""
    base = plan.points[0]
    servers = [r for r in results if r.settings.served and r.settings.in_flight == base.in_flight]
    if not servers or results[0].point != 1:
        return None
    baseline = results[0]
    # The best of several servers is judged, so their intervals must hold together.
    rows = {result.point: _row(result, baseline, len(servers)) for result in results}
    server = max(servers, key=lambda result: rows[result.point].ratio)
    best = max(rows.values(), key=lambda row: row.ratio)
    low, high = rows[server.point].interval or (0, math.inf)
    verdict: Verdict = "tie"
    if low > 1:
        verdict = "server"
    elif high < 1:
        verdict = "local"
    ceiling_ratio = _ceiling_ratio(baseline)
    findings = [finding for result in results for finding in result.findings]
    return Advice(
        verdict=verdict,
        text=_sentence(verdict, rows[server.point], best, results),
        caution=next((each.text for each in findings if each.code == "short_run"), None),
        rows=list(rows.values()),
        why=_why(baseline, server),
        assumed=_assumed(baseline, ceiling_ratio),
        ceiling_states_per_s=ceiling_ratio * baseline.states_per_s if ceiling_ratio else None,
        ceiling_ratio=ceiling_ratio,
        not_measured=_not_measured(plan, results),
        best=best.point,
        best_flags=_flags(plan.points[best.point - 1], plan),
    )


def _row(result: PointResult, baseline: PointResult, comparisons: int) -> Row:
    point, rates = result.settings, result.per_repeat.states_per_s.values
    estimate = ratio(rates, baseline.per_repeat.states_per_s.values, comparisons)
    parts, changes = [f"in each worker ({result.resolved.device})"], []
    if point.served:
        wait = f"wait {point.max_wait_ms:g} ms" if point.max_wait_ms else "no wait"
        parts = [f"{point.transport} server", wait]
        changes.append("add a server")
    if point.in_flight != baseline.settings.in_flight:
        parts.append(f"{point.in_flight} games")
        changes.append("interleave games")
    if point.cuda_graphs:
        parts.append("graphs")
    return Row(
        point=result.point,
        setup=", ".join(parts),
        states_per_s=geometric_mean(rates),
        ratio=estimate.value,
        interval=None if result is baseline else estimate.bounds,
        mean_batch=result.mean_batch,
        change="both" if len(changes) > 1 else "".join(changes) or "nothing",
    )


def _sentence(verdict: Verdict, server: Row, best: Row, results: list[PointResult]) -> str:
    simulated = simulated_devices(results)
    where = f" on the simulated {' and '.join(simulated)}" if simulated else ""
    opening = {"server": "Build a server", "local": "Do not build a server", "tie": "It is a tie"}
    low, high = server.interval or (0, math.inf)
    spread = f"{number(low)} to {number(high)}" if high < 100 * low else "no useful interval"
    if verdict == "tie" and high > 2 * low:
        opening["tie"] = "Too noisy to call, so raise --repeats or --duration_s"
    text = (
        f"{opening[verdict]}: for the workers as they are, the best server{where} runs at "
        f"{number(server.ratio)} times the rate of a model in each worker ({spread})."
    )
    if best.change in ("interleave games", "both"):
        text += f" If they can be rewritten, `{best.setup}` gives {number(best.ratio)} times."
    return text


def _why(baseline: PointResult, server: PointResult) -> str:
    stages = server.stages_s.means()
    own_s, total_s = baseline.stages_s.means()["forward"], sum(stages.values())
    text = (
        f"A worker's own model call takes {duration(own_s)}. A request to the best server takes "
        f"{duration(total_s)}: {duration(stages['forward'])} in the model, on batches of "
        f"{number(server.mean_batch)}, {duration(stages['queue'])} queueing and "
        f"{duration(total_s - stages['forward'] - stages['queue'])} in transit and copies "
        f"(p95 {duration(server.observer_latency.p95)} in all)."
    )
    if baseline.cpu and (cores_are_full(baseline) or cores_are_full(server)):
        text += (
            f" The {baseline.cpu.cores:g} cores were full, so these times include waiting "
            "for one, and more cores may change the verdict."
        )
    return text


def _ceiling_ratio(baseline: PointResult) -> float | None:
    """The gain from free inference, with which a worker would only think."""
    point = baseline.settings
    if not (point.think_ms or point.worker or point.env):
        return None
    return point.observers / baseline.think_s.mean / baseline.requests_per_s


def _assumed(baseline: PointResult, ceiling_ratio: float | None) -> str:
    if ceiling_ratio is None:
        return (
            "The workers do no work between requests, so free inference would have no ceiling. "
            "Think time decides the answer: give yours with --think_ms, --env or --worker."
        )
    point = baseline.settings
    sources = [f"--think_ms {point.think_ms:g} ({point.think})"] if point.think_ms else []
    sources += [name.rpartition("/")[2] for name in (point.worker, point.env) if name]
    return (
        f"Think time comes from {' and '.join(sources)}, and measured "
        f"{duration(baseline.think_s.mean)} a request with any wait for a core. Free inference "
        f"would give about {number(ceiling_ratio * baseline.states_per_s)} states/s, "
        f"{number(ceiling_ratio)} times the baseline."
    )


def _not_measured(plan: Plan, results: list[PointResult]) -> list[str]:
    base, measured = plan.points[0], {result.point for result in results}
    left = ["training on the same device", "other numbers of workers"]
    if len({point.in_flight for point in plan.points}) == 1:
        why = "your worker's loop blocks" if base.worker else "they would pass a limit"
        left.insert(0, f"several games a worker ({why})")
    if simulated_devices(results):
        left.insert(0, "a real device")
    elif not any(result.resolved.on_cuda for result in results):
        left.insert(0, "a GPU (try --device sim:FILE)")
    else:
        left.append(f"workers on {'their CPUs' if base.device_of(0) != 'cpu' else 'the GPU'}")
    return left + [plan.label(i) for i in range(len(plan.points)) if i + 1 not in measured]


def _flags(point: Point, plan: Plan) -> str:
    """The settings that differ from the defaults."""
    default = replace(Point(), width=point.out_features, world_size=point.world_size)
    if not point.served:
        point = replace(point, max_wait_ms=default.max_wait_ms)
    if not point.served and point.device_of(0) == "cpu":
        point = replace(point, device=default.device)
    words = []
    for name, value in asdict(point).items():
        if value != getattr(default, name):
            words += [f"--{name}", to_text(value)]
    if plan.options.model_args:
        words += ["--model_args", json.dumps(plan.options.model_args)]
    return shlex.join(words)
