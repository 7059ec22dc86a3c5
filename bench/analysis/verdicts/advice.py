"""Should I build a server? The verdict and its reasons, from the results that `advise` measured."""

import json
import math
import shlex
from dataclasses import asdict, replace
from statistics import geometric_mean
from typing import Any

from bench.analysis.findings.bottleneck import SATURATED, cpu_share
from bench.analysis.metrics.summary import OBSERVER_LATENCY, Result
from bench.analysis.report import simulated_devices
from bench.analysis.statistics import ratio
from bench.analysis.units import duration, number
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.plan.values import to_text

Row = dict[str, Any]


def advise(plan: Plan, results: list[Result]) -> dict[str, Any] | None:
    """None until the baseline and one server for the workers as they are have been measured."""
    base = plan.points[0]
    pairs = [(plan.points[result["point"] - 1], result) for result in results]
    as_is = [r for point, r in pairs if point.served and point.in_flight == base.in_flight]
    if not as_is or results[0]["point"] != 1:
        return None
    baseline = results[0]
    # The best of several servers is judged, so their intervals must hold together.
    rows = {r["point"]: _row(point, r, base, baseline, len(as_is)) for point, r in pairs}
    server = max(as_is, key=lambda result: rows[result["point"]]["ratio"])
    best = max(rows.values(), key=lambda row: row["ratio"])
    low, high = rows[server["point"]]["interval"] or (0, math.inf)
    verdict = "server" if low > 1 else "local" if high < 1 else "tie"
    return {
        "verdict": verdict,
        "text": _sentence(verdict, rows[server["point"]], best, results),
        "caution": next(
            (f["text"] for r in results for f in r["findings"] if f["code"] == "short_run"), None
        ),
        "rows": list(rows.values()),
        "why": _why(baseline, server),
        **_ceiling(base, baseline),
        "not_measured": _not_measured(plan, results),
        "best": best["point"],
        "best_flags": _flags(plan.points[best["point"] - 1], plan),
    }


def _row(point: Point, result: Result, base: Point, baseline: Result, comparisons: int) -> Row:
    rates = [each["per_repeat"]["states_per_s"]["values"] for each in (result, baseline)]
    estimate = ratio(rates[0], rates[1], comparisons)
    has_interval = estimate.low is not None and result is not baseline
    parts, changes = [f"in each worker ({result['resolved']['device']})"], []
    if point.served:
        wait = f"wait {point.max_wait_ms:g} ms" if point.max_wait_ms else "no wait"
        parts = [f"{point.transport} server", wait]
        changes.append("add a server")
    if point.in_flight != base.in_flight:
        parts.append(f"{point.in_flight} games")
        changes.append("interleave games")
    if point.cuda_graphs:
        parts.append("graphs")
    return {
        "point": result["point"],
        "setup": ", ".join(parts),
        "states_per_s": geometric_mean(rates[0]),
        "ratio": estimate.value,
        "interval": [estimate.low, estimate.high] if has_interval else None,
        "mean_batch": result["mean_batch"],
        "change": "both" if len(changes) > 1 else "".join(changes) or "nothing",
    }


def _sentence(verdict: str, server: Row, best: Row, results: list[Result]) -> str:
    simulated = simulated_devices(results)
    where = f" on the simulated {' and '.join(simulated)}" if simulated else ""
    opening = {"server": "Build a server", "local": "Do not build a server", "tie": "It is a tie"}
    low, high = server["interval"] or (0, math.inf)
    spread = f"{number(low)} to {number(high)}" if high < 100 * low else "no useful interval"
    if verdict == "tie" and high > 2 * low:
        opening["tie"] = "Too noisy to call, so raise --repeats or --duration_s"
    text = (
        f"{opening[verdict]}: for the workers as they are, the best server{where} runs at "
        f"{number(server['ratio'])} times the rate of a model in each worker ({spread})."
    )
    if best["change"] in ("interleave games", "both"):
        text += f" If they can be rewritten, `{best['setup']}` gives {number(best['ratio'])} times."
    return text


def _why(baseline: Result, server: Result) -> str:
    stages = {name: times["mean"] for name, times in server["stages_s"].items()}
    own_s, total_s = baseline["stages_s"]["forward"]["mean"], sum(stages.values())
    text = (
        f"A worker's own model call takes {duration(own_s)}. A request to the best server takes "
        f"{duration(total_s)}: {duration(stages['forward'])} in the model, on batches of "
        f"{number(server['mean_batch'])}, {duration(stages['queue'])} queueing and "
        f"{duration(total_s - stages['forward'] - stages['queue'])} in transit and copies "
        f"(p95 {duration(server[OBSERVER_LATENCY]['p95'])} in all)."
    )
    if max(cpu_share(baseline), cpu_share(server)) >= SATURATED:
        text += (
            f" The {baseline['cpu']['cores']:g} cores were full, so these times include waiting "
            "for one, and more cores may change the verdict."
        )
    return text


def _ceiling(point: Point, baseline: Result) -> dict[str, Any]:
    """With free inference, a worker would only think."""
    if not (point.think_ms or point.worker or point.env):
        assumed = (
            "The workers do no work between requests, so free inference would have no ceiling. "
            "Think time decides the answer: give yours with --think_ms, --env or --worker."
        )
        return {"assumed": assumed, "ceiling_states_per_s": None, "ceiling_ratio": None}
    think_s = baseline["think_s"]["mean"]
    gain = point.observers / think_s / baseline["requests_per_s"]
    sources = [f"--think_ms {point.think_ms:g} ({point.think})"] * bool(point.think_ms)
    sources += [name.rpartition("/")[2] for name in (point.worker, point.env) if name]
    ceiling = gain * baseline["states_per_s"]
    assumed = (
        f"Think time comes from {' and '.join(sources)}, and measured {duration(think_s)} a "
        f"request with any wait for a core. Free inference would give about {number(ceiling)} "
        f"states/s, {number(gain)} times the baseline."
    )
    return {"assumed": assumed, "ceiling_states_per_s": ceiling, "ceiling_ratio": gain}


def _not_measured(plan: Plan, results: list[Result]) -> list[str]:
    base, measured = plan.points[0], {result["point"] for result in results}
    left = ["training on the same device", "other numbers of workers"]
    if len({point.in_flight for point in plan.points}) == 1:
        why = "your worker's loop blocks" if base.worker else "they would pass a limit"
        left.insert(0, f"several games a worker ({why})")
    if simulated_devices(results):
        left.insert(0, "a real device")
    elif not any("cuda" in result["resolved"]["device"] for result in results):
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
