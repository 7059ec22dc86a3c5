"""The tables of a run or a recording, for the terminal and the HTML alike."""

from collections.abc import Callable
from typing import Any

from bench.analysis.metrics import profile
from bench.analysis.metrics.agent_time import MEANWHILE, SHARES
from bench.analysis.metrics.stages import STAGES
from bench.analysis.metrics.summary import METRICS, OBSERVER_LATENCY, Result
from bench.analysis.units import MISSING, duration, number, percent
from bench.output.table import Table
from bench.plan.values import to_text

Content = dict[str, Any]
Cells = Callable[[Result], list[list[str]]]
_PROFILE_TITLES = ("Kernels and copies", "CUDA API calls", "CPU operators (own time)")


def label(content: Content, result: Result) -> str:
    return " ".join(f"{name}={to_text(result[name])}" for name in content["swept"])


def headline(content: Content, narrow: bool) -> list[Table]:
    """The first table, and a legend if the swept settings do not fit into a `narrow` terminal."""
    results, swept = content["benchmark_results"], content["swept"]
    columns: dict[str, Callable[[Result], str]] = {
        "requests/s": lambda result: number(result["requests_per_s"])
    }
    if any(result["states_per_s"] != result["requests_per_s"] for result in results):
        columns["states/s"] = lambda result: number(result["states_per_s"])
    for name in ("p50", "p95", "p99"):
        columns[name] = _cell_of(OBSERVER_LATENCY, name)
    columns["mean batch"] = lambda result: number(result["mean_batch"])
    figures = [[cell(result) for cell in columns.values()] for result in results]
    names = [[str(r["point"]), *(to_text(r[name]) for name in swept)] for r in results]
    title = "Throughput, and latency as observers see it"
    if content.get("repeats", 1) > 1:
        title += " (medians of the repeats)"
    rows = [name + row for name, row in zip(names, figures)]
    whole = Table(title, ["point", *swept, *columns], rows, 1 + len(swept))
    if not narrow or whole.excess() <= 0:
        return [whole]
    legend = [[str(result["point"]), label(content, result)] for result in results]
    return [
        Table(title, ["point", *columns], [name[:1] + row for name, row in zip(names, figures)]),
        Table("Points", ["point", "settings"], legend, 2),
    ]


def details(content: Content) -> list[Table]:
    results = content["benchmark_results"]

    def table(title: str, headers: list[str], cells: Cells, labels: int = 0) -> Table:
        rows = [[str(result["point"]), *row] for result in results for row in cells(result)]
        if len(results) == 1:
            return Table(title, headers, [row[1:] for row in rows], labels)
        return Table(title, ["point", *headers], rows, labels + 1)

    tables = [
        table("Repeats, in requests/s", ["each", "median", "95% interval"], _repeats, 1),
        table("Open loop", ["offered/s", "achieved/s", "never sent"], _open_loop),
        table("Percentiles", ["metric", "p50", "p75", "p90", "p95"], _metrics, 1),
        (
            table("Stages of a request", ["stage", "mean", "p50", "p95"], _stages, 1)
            if len(results) == 1
            else table("Stages of a request (means)", [*STAGES, "think"], _stage_means)
        ),
        table("The agent's time", ["agent", "device", "states/s", "batch", *SHARES], _agents, 2),
        table("What observers were doing during no_requests", list(MEANWHILE), _meanwhile),
        table("GPU", ["agent", "utilisation", "memory MiB", "power W", "padding"], _gpus, 1),
    ]
    for result in results:
        tables += _profile(result, f", point {result['point']}" if len(results) > 1 else "")
    return [each for each in tables if each.rows]


def _cell_of(metric: str, name: str) -> Callable[[Result], str]:
    show = duration if "seconds" in metric else number
    return lambda result: show((result[metric] or {}).get(name))


def _repeats(result: Result) -> list[list[str]]:
    rates = result.get("per_repeat", {}).get("requests_per_s")
    if not (rates and rates["interval"]):
        return []
    each = "  ".join(number(value) for value in rates["values"])
    return [[each, number(rates["median"]), " to ".join(map(number, rates["interval"]))]]


def _open_loop(result: Result) -> list[list[str]]:
    load = result["open_loop"]
    if not load:
        return []
    return [
        [number(load["offered_per_s"]), number(load["achieved_per_s"]), f"{load['never_sent']:,}"]
    ]


def _metrics(result: Result) -> list[list[str]]:
    return [
        [
            metric.removesuffix(" (seconds)") + (" (1/s)" if "throughput" in metric else ""),
            *(_cell_of(metric, name)(result) for name in ("p50", "p75", "p90", "p95")),
        ]
        for metric in METRICS
        if result[metric]
    ]


def _stages(result: Result) -> list[list[str]]:
    rows = result["stages_s"] | {"(think, before it)": result["think_s"]}
    return [[name, *map(duration, times.values())] for name, times in rows.items() if times]


def _stage_means(result: Result) -> list[list[str]]:
    stages = [*(result["stages_s"][name] for name in STAGES), result["think_s"]]
    return [[duration(times["mean"]) if times else MISSING for times in stages]]


def _agents(result: Result) -> list[list[str]]:
    return [
        [
            agent["name"],
            "simulated" if agent["device"] == "sim" else agent["device"],
            *(number(agent[key]) for key in ("states_per_s", "mean_batch")),
            *(percent(agent["agent_time"][name]) for name in SHARES),
        ]
        for agent in result["per_agent"] or []
    ]


def _meanwhile(result: Result) -> list[list[str]]:
    split = result["no_requests_while"]
    return [[percent(split[name]) for name in MEANWHILE]] if split else []


def _gpus(result: Result) -> list[list[str]]:
    rows = []
    for agent in result["per_agent"] or []:
        if agent["gpu"] or result["padding_share"] is not None:
            utilisation, memory, power = (agent["gpu"] or dict.fromkeys("ump")).values()
            shares = (None if utilisation is None else utilisation / 100, result["padding_share"])
            used, padding = map(percent, shares)
            rows.append([agent["name"], used, number(memory), number(power), padding])
    return rows


def _profile(result: Result, where: str) -> list[Table]:
    found = result.get("profile")
    if not found:
        return []
    tables = []
    for key, title in zip(profile.TABLES, _PROFILE_TITLES):
        title = f"{title} under the profiler{where}"
        if key == "kernels":
            title += f"; a kernel ran for {percent(found['kernel_share'])} of the time"
        rows = [
            [
                *(
                    row["name"],
                    percent(row["share"]),
                    duration(row["total_s"]),
                    f"{row['calls']:,}",
                ),
                *(duration(row[name]) for name in ("mean_s", "min_s", "max_s")),
            ]
            for row in found[key]
        ]
        tables.append(
            Table(title, ["name", "share", "total", "calls", "average", "min", "max"], rows)
        )
    return tables
