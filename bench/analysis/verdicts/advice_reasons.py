"""The reasons that `advise` prints below a table: why, what it assumed, and what it left out."""

import math

from bench.analysis.findings.evidence import cores_are_full
from bench.analysis.result import PointResult, simulated_devices
from bench.analysis.units import duration, number, percent
from bench.analysis.verdicts.advice_table import Rows

_GIVE = "Think time decides the answer: give yours with --think_ms, --env or --worker."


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
    if server.learner and server.observer_time:
        text += (
            f" With that server, the learner is busy for {percent(server.learner.busy_share)} of "
            f"the time, and the workers are blocked for {percent(server.observer_time.blocked)}."
        )
    if baseline.cpu and (cores_are_full(baseline) or cores_are_full(server)):
        text += (
            f" The {baseline.cpu.cores:g} cores were full, so these times include waiting "
            "for one, and more cores may change the verdict."
        )
    return text


def ceiling(rows: Rows) -> float | None:
    """The states/s of workers that only think. None if they do not think, or have a learner."""
    point, cpu = rows.baseline.settings, rows.baseline.cpu
    if rows.baseline.learner or not (point.thinks or point.worker or point.env):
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
        f"The workers do no work between requests, so free inference would have no ceiling. {_GIVE}"
    )
    if learner := rows.baseline.learner:
        point = rows.baseline.settings
        step = f"real, on {learner.device}" if learner.device else f"--train_ms {point.train_ms:g}"
        thinks = point.thinks or point.worker or point.env
        text = (
            f"With its steps ({step}), the learner can train on at most "
            f"{number(learner.most_per_s)} states/s. "
        ) + (
            f"Thinking measured {duration(rows.baseline.think_s.mean)} a request."
            if thinks
            else _GIVE
        )
    elif ceiling_per_s:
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
    if not base.trains_for_real:
        is_waited = train_ms or base.train_batch
        left.append("training on the same device" if is_waited else "training (give --train_batch)")
    if not has_several_tables:
        left.append("more numbers of workers (give --observers 2,8,32)")
    if any(result.resolved.on_cuda for result in rows.results):
        left.append(f"workers on {'their CPUs' if base.device_of(0) != 'cpu' else 'the GPU'}")
    return left
