"""The tables of a run or a recording, for the terminal and the HTML alike."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from msgspec import structs

from bench.analysis.metrics.spans import NamedSpans, Spans, SpanTimes
from bench.analysis.report import ResultsReport
from bench.analysis.result import (
    IDLE_CAUSES,
    SHARES,
    STAGES,
    GpuUse,
    ObserverTime,
    PointResult,
    Result,
)
from bench.analysis.units import MISSING, duration, number, percent
from bench.output.profile_tables import profile_tables
from bench.output.table import Table
from bench.plan.sweep import FLEET_SIZES
from bench.plan.values import to_text

_NOTABLE = 0.1  # of the observers' time
Rows = list[list[str]]


def headline(report: ResultsReport, narrow: bool) -> list[Table]:
    """The main table, and a legend if the swept settings do not fit into a `narrow` terminal."""
    results, swept = report.results, report.swept
    has_states = any(result.states_per_s != result.requests_per_s for result in results)
    rates = ["requests/s", "states/s"] if has_states else ["requests/s"]
    has_batches = not all(result.target for result in results)
    has_errors = any(result.target for result in results)
    headers = [*rates, "p50", "p95", "p99", "max"] + ["mean batch"] * has_batches
    headers += ["errors"] * has_errors
    times = [result.observer_time for result in results if result.observer_time]
    shares = {"blocked": "blocked"} if any(time.blocked for time in times) else {}
    if not shares and any(time.thinking >= _NOTABLE for time in times):
        shares = {"waiting": "awaiting_reply"}
    headers += shares
    title = "Throughput, and latency as observers see it"
    if report.repeats > 1:
        title += " (medians of the repeats)"
    whole, short, legend = [], [], []
    for result in results:
        point, figures = str(result.point), _headline_figures(result, has_states)
        figures += [number(result.mean_batch)] * has_batches
        figures += [f"{result.errors:,}{' INVALID' * result.invalid}"] * has_errors
        figures += [percent(getattr(result.observer_time, name, None)) for name in shares.values()]
        values = {name: _shown(result, name) for name in swept}
        whole.append([point, *(values[name] for name in swept), *figures])
        short.append([point, *figures])
        legend.append(
            [point, " ".join(f"{name}={text}" for name, text in values.items() if text != MISSING)]
        )
    table = Table(title, ["point", *swept, *headers], whole, 1 + len(swept))
    if not narrow or table.excess() <= 0:
        return [table]
    return [
        Table(title, ["point", *headers], short),
        Table("Points", ["point", "settings"], legend, 2),
    ]


def _shown(result: Result, name: str) -> str:
    value = result.values_of([name])[name]
    return MISSING if value is None and result.target else to_text(value)


def _table(
    report: ResultsReport,
    title: str,
    headers: list[str],
    cells: Callable[[Result], Rows],
    labels: int = 0,
) -> Table:
    rows = [[str(result.point), *row] for result in report.results for row in cells(result)]
    if len(report.results) == 1:
        return Table(title, headers, [row[1:] for row in rows], labels)
    return Table(title, ["point", *headers], rows, labels + 1)


def robots(report: ResultsReport) -> list[Table]:
    swept = [name for name in report.swept if name not in FLEET_SIZES]

    def cells(result: Result) -> Rows:
        if not (control := result.control):
            return []
        figures = [percent(control.starved_share), percent(control.worst_starved_share)]
        figures += map(duration, control.ages_s)
        return [[*(_shown(result, name) for name in swept), f"{control.robots:,}", *figures]]

    headers = [*swept, "robots", "starved", "worst robot", "age p50", "age p95"]
    table = _table(report, "Starved ticks, and the age of the actions", headers, cells, len(swept))
    return [table] if table.rows else []


def training(report: ResultsReport) -> list[Table]:
    headers = ["trained/s", "busy", "step", "lag", "lag p95", "lag max", "update pause"]
    title = "The learner, and the observers' p95 latency during its steps and between them"
    table = _table(report, title, [*headers, "p95 during", "p95 between"], _learner)
    return [table] if table.rows else []


def details(report: ResultsReport) -> list[Table]:
    results, table = report.results, partial(_table, report)
    for_experts = [
        (
            table("Stages of a request", ["stage", "mean", "p50", "p95"], _stages, 1)
            if len(results) == 1
            else table("Stages of a request (means)", [*STAGES, "think"], _stage_means)
        ),
        table("The observers' time", list(ObserverTime.__struct_fields__), _observer_time),
        table("The agent's time", ["agent", "device", "states/s", "batch", *SHARES], _agents, 2),
        table(
            "The agent's work on other batches during forward",
            ["agent", "share of its time"],
            _work_during_forward,
            1,
        ),
        table("What observers were doing during no_requests", list(IDLE_CAUSES), _idle_causes),
    ]
    percentiles = table("Percentiles", ["metric", "p50", "p75", "p90", "p95"], _percentiles, 1)
    tables = [
        table("Repeats, in requests/s", ["each", "median", "95% interval"], _repeats, 1),
        table("Open loop", ["offered/s", "achieved/s", "never sent"], _open_loop),
        replace(percentiles, is_for_experts=all(result.control for result in results)),
        *(replace(each, is_for_experts=True) for each in for_experts),
        table("GPU", ["agent", "utilisation", "memory MiB", "power W", "padding"], _gpus, 1),
    ]
    for result in results:
        if result.profile:
            where = f", point {result.point}" if len(results) > 1 else ""
            tables += profile_tables(result.profile, where)
    return [each for each in map(Table.without_zeros, tables) if each.rows]


def _headline_figures(result: Result, has_states: bool) -> list[str]:
    cells = [number(result.requests_per_s)]
    if has_states:
        cells.append(number(result.states_per_s))
    latency = result.observer_latency
    times = (latency.p50, latency.p95, latency.p99, latency.max) if latency else (None,) * 4
    return [*cells, *map(duration, times)]


def _learner(result: Result) -> Rows:
    if not (learner := result.learner):
        return []
    cells = [number(learner.trained_per_s), percent(learner.busy_share), duration(learner.step_s)]
    cells += [f"{learner.lag.mean:.1f}", str(learner.lag.p95), str(learner.lag.max)]
    times = learner.update_pause_s, learner.p95_training_s, learner.p95_otherwise_s
    return [[*cells, *map(duration, times)]]


def _observer_time(result: Result) -> Rows:
    time = result.observer_time
    return [[percent(share) for share in structs.astuple(time)]] if time else []


def _repeats(result: Result) -> Rows:
    if not isinstance(result, PointResult):
        return []
    rates = result.per_repeat.requests_per_s
    if not rates.interval:
        return []
    each = "  ".join(number(value) for value in rates.values)
    return [[each, number(rates.median), " to ".join(map(number, rates.interval))]]


def _open_loop(result: Result) -> Rows:
    load = result.open_loop
    if not load:
        return []
    return [[number(load.offered_per_s), number(load.achieved_per_s), f"{load.never_sent:,}"]]


def _percentiles(result: Result) -> Rows:
    metrics = [
        ("agent latency", result.agent_latency, duration),
        ("agent throughput (1/s)", result.agent_throughput, number),
        ("observer latency", result.observer_latency, duration),
        ("observer throughput (1/s)", result.observer_throughput, number),
    ]
    return [
        [title, *map(show, (found.p50, found.p75, found.p90, found.p95))]
        for title, found, show in metrics
        if found
    ]


def _stages(result: Result) -> Rows:
    rows = result.stages_s.known() | ({"server's own": result.server_s} if result.server_s else {})
    if result.think_s:
        rows["(think, before it)"] = result.think_s
    return [[name, *map(duration, structs.astuple(times))] for name, times in rows.items()]


def _stage_means(result: Result) -> Rows:
    stages = [*structs.astuple(result.stages_s), result.think_s]
    return [[duration(times.mean) if times else MISSING for times in stages]]


def _agents(result: Result) -> Rows:
    return [
        [
            agent.name,
            "simulated" if agent.device == "sim" else agent.device,
            number(agent.states_per_s),
            number(agent.mean_batch),
            *map(percent, structs.astuple(agent.agent_time)),
        ]
        for agent in result.per_agent or []
    ]


def _work_during_forward(result: Result) -> Rows:
    agents = [agent for agent in result.per_agent or [] if agent.host_beside_forward is not None]
    return [[agent.name, percent(agent.host_beside_forward)] for agent in agents]


def _idle_causes(result: Result) -> Rows:
    split = result.no_requests_while
    return [[percent(share) for share in structs.astuple(split)]] if split else []


def _gpus(result: Result) -> Rows:
    rows = []
    for agent in result.per_agent or []:
        if agent.gpu or result.padding_share is not None:
            gpu = agent.gpu or GpuUse(None, None, None)
            used = None if gpu.utilisation_percent is None else gpu.utilisation_percent / 100
            figures = [percent(used), number(gpu.memory_mib), number(gpu.power_w)]
            rows.append([agent.name, *figures, percent(result.padding_share)])
    return rows


def span_tables(spans: Spans) -> list[Table]:
    durations = [_span_cells(row, row.duration_s) for row in spans.names if row.duration_s]
    gaps = [_span_cells(row, row.gap_s) for row in spans.names if row.gap_s]
    iterations = [
        [
            row.process,
            f"{row.iterations:,}",
            duration(row.mean_s),
            duration(row.active_s),
            duration(row.idle_s),
            percent(row.idle_s / row.mean_s if row.mean_s else None),
        ]
        for row in spans.iterations
    ]
    by_name = ["process", "name", "count", *SpanTimes.__struct_fields__]
    by_process = ["process", "iterations", "length", "active", "idle", "idle share"]
    found = [
        Table("Durations", by_name, durations, 2),
        Table("Gaps since the thread's event before", by_name, gaps, 2, is_for_experts=True),
        Table("The mean iteration", by_process, iterations),
    ]
    return [table for table in found if table.rows]


def _span_cells(row: NamedSpans, times: SpanTimes) -> list[str]:
    return [row.process, row.name, f"{row.count:,}", *map(duration, structs.astuple(times))]
