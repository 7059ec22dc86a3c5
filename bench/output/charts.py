"""The pictures of report.html that compare points or trials, as SVG."""

import io
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter, PercentFormatter
from msgspec import structs

from bench.analysis.profile_result import HostActivity, Profile
from bench.analysis.result import SHARES, STAGES, Percentiles, Result
from bench.analysis.units import duration
from bench.analysis.verdicts.tuned import Row, Tuned
from bench.plan.settings import SETTINGS, ServerSettings
from bench.plan.sweep import FLEET_SIZES
from bench.plan.values import to_text

Chart = tuple[str, str]  # caption, SVG
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
}
COLOURS = {
    "backlog": "#882255",
    "to_agent": "#88ccee",
    "queue": "#ddcc77",
    "prepare": "#44aa99",
    "forward": "#117733",
    "reply": "#cc6677",
    "to_observer": "#332288",
    "unread": "#aa4499",
    "host": "#cc6677",
    "filling": "#ddcc77",
    "no_requests": "#cccccc",
    "kernel": "#117733",
    "launching": "#cc6677",
    "allocating": "#882255",
    "synchronising": "#88ccee",
    "copying": "#332288",
    "other_api": "#aa4499",
    "operator": "#ddcc77",
    "nothing_recorded": "#cccccc",
}
MOST_IN_LEGEND = 10
_MOST_PROFILES, _MOST_STEPS = 4, 12
_WIDTH = 9.5
_LONGEST_LABEL = 44
_MARKS = {
    "kept": ("o", COLOURS["forward"]),
    "over": ("x", COLOURS["reply"]),
    "overloaded": ("s", COLOURS["backlog"]),
    "emulation late": ("d", "#888888"),
    "invalid": ("v", "black"),
}


def figure(height: float, columns: int = 1) -> tuple[Figure, Any]:
    made = Figure((_WIDTH, height), layout="constrained")
    return made, made.subplots(1, columns)


def svg(made: Figure) -> str:
    text = io.StringIO()
    made.savefig(text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    return text.getvalue()[text.getvalue().index("<svg") :]


def short(text: str, width: int = _LONGEST_LABEL) -> str:
    text = text.encode(errors="replace").decode()
    return text if len(text) <= width else f"{text[: width // 3]}...{text[3 - width * 2 // 3 :]}"


def point_name(result: Result, swept: Sequence[str]) -> str:
    used = [v for v in result.values_of(swept).values() if v is not None or not result.target]
    values = ", ".join(map(to_text, used))
    return short(f"{result.point}: {values}").rstrip(": ")


def scale(axes: Axes, which: str, values: list[float], is_time: bool = False) -> None:
    """From zero, or logarithmic if the values span more than a factor of 30."""
    axis = getattr(axes, f"{which}axis")
    if min(values) > 0 and max(values) / min(values) > 30:
        getattr(axes, f"set_{which}scale")("log")
        axis.set_major_locator(LogLocator(subs=(1, 3) if max(values) / min(values) < 1e3 else (1,)))
        axis.set_minor_formatter(NullFormatter())
    else:
        getattr(axes, f"set_{which}lim")(0, max(values) * 1.1 or 1)
    axis.set_major_formatter(FuncFormatter(lambda v, _: duration(v) if is_time else f"{v:,.10g}"))


class _Timed(NamedTuple):
    """A result that has requests, and so a rate and a latency."""

    result: Result
    rate: float
    latency: Percentiles


def sweep_charts(results: Sequence[Result], swept: Sequence[str]) -> Iterator[Chart]:
    timed = [
        _Timed(result, result.requests_per_s, result.observer_latency)
        for result in results
        if result.requests_per_s and result.observer_latency and not result.invalid
    ]
    if len({each.control.robots for each in results if each.control}) > 1:
        yield starved_against_robots(results, swept)
    if len(timed) > 1:
        for name in swept:  # a target has none of our agent's settings
            own = [
                e for e in timed if not e.result.target or SETTINGS[name].part is not ServerSettings
            ]
            if own:
                yield f"Throughput and latency against {name}", _against(own, name, swept)
    if timed:
        yield "Latency against throughput", _latency_against_rate(timed)
    if staged := [each.result for each in timed if not each.result.target]:
        names = [point_name(result, swept) for result in staged]
        means = [result.stages_s.means() for result in staged]
        yield "Recorded stages of the mean request", _stacked(names, means, STAGES, totals=True)
    agents = [(result, agent) for result in results for agent in result.per_agent or []]
    if agents:
        names = [
            short(agent.name)
            if len(results) == 1
            else f"{point_name(result, swept)} ({agent.name})"
            for result, agent in agents
        ]
        shares = [structs.asdict(agent.agent_time) for _, agent in agents]
        yield "Where each agent's time went", _stacked(names, shares, SHARES, totals=False)
    for result in results:
        if result.profile and result.profile.idle_while and len(results) <= _MOST_PROFILES:
            where = f", point {result.point}" if len(results) > 1 else ""
            caption = f"The GPU's time under the profiler{where}: a kernel ran, or the host was"
            yield caption, _gpu_time(result.profile)


def starved_against_robots(results: Sequence[Result], swept: Sequence[str]) -> Chart:
    made, axes = figure(3.4)
    others = [name for name in swept if name not in FLEET_SIZES]
    series = defaultdict(list)
    for result in results:
        if control := result.control:
            values = result.values_of(others).items()
            title = short(", ".join(f"{name}={to_text(value)}" for name, value in values))
            series[title].append((control.robots, control.starved_share))
    for title, own in series.items():
        axes.plot(*zip(*sorted(own)), "o-", markersize=4, label=title, clip_on=False)
    axes.set(xlabel="robots", ylabel="ticks without an action", xlim=(0, None))
    axes.set_ylim(0, max(axes.get_ylim()[1], 0.05))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    if 1 < len(series) <= MOST_IN_LEGEND:
        axes.legend()
    return "Starved ticks against robots", svg(made)


def _gpu_time(profile: Profile) -> str:
    rows = [("whole", profile.kernel_share, profile.idle_while)]
    parts = [profile.start_up, profile.steady] if profile.start_up else []
    for part in filter(None, [*parts, *profile.steps[:_MOST_STEPS]]):
        rows.append((short(part.name), part.kernel_share, part.idle_while))
    shares = [
        {"kernel": busy or 0} | (structs.asdict(idle) if idle else {}) for _, busy, idle in rows
    ]
    kinds = ("kernel", *HostActivity.__struct_fields__)
    return _stacked([name for name, _, _ in rows], shares, kinds, totals=False)


def _against(timed: list[_Timed], name: str, swept: Sequence[str]) -> str:
    made, (left, right) = figure(3.2, 2)

    def value_of(each: _Timed) -> Any:
        return each.result.values_of([name])[name]

    values = list(dict.fromkeys(map(value_of, timed)))
    is_number = all(type(value) in (int, float) for value in values)
    values = sorted(values) if is_number else values
    series = defaultdict(list)
    for each in sorted(timed, key=lambda each: values.index(value_of(each))):
        others = each.result.values_of(key for key in swept if key != name)
        series[short(", ".join(f"{key}={to_text(v)}" for key, v in others.items()))].append(each)
    for title, own in series.items():
        positions = [values.index(value_of(each)) for each in own]
        (line,) = left.plot(positions, [each.rate for each in own], "o-", markersize=4, label=title)
        p50, p95 = [each.latency.p50 for each in own], [each.latency.p95 for each in own]
        right.plot(positions, p50, "o-", markersize=4, color=line.get_color())
        right.plot(positions, p95, "^--", markersize=4, color=line.get_color())
    step = -(-len(values) // 10)
    titles = [short(to_text(value), 20) for value in values][::step]
    for axes in (left, right):
        slant = 30 if sum(map(len, titles)) > 45 else 0
        axes.set_xticks(range(0, len(values), step), titles, rotation=slant)
        axes.set_xlabel(name)
    left.set_ylabel("requests/s")
    right.set_ylabel("latency: p50 solid, p95 dashed")
    scale(left, "y", [each.rate for each in timed])
    scale(right, "y", [s for each in timed for s in (each.latency.p50, each.latency.p95)], True)
    if 1 < len(series) <= MOST_IN_LEGEND:
        made.legend(loc="outside lower center", ncols=min(len(series), 3 if len(swept) > 2 else 5))
    return svg(made)


def _latency_against_rate(timed: list[_Timed]) -> str:
    made, axes = figure(2.2 if len(timed) == 1 else 3.8)
    rates = [each.rate for each in timed]
    p50, p95 = [each.latency.p50 for each in timed], [each.latency.p95 for each in timed]
    axes.vlines(rates, p50, p95, color="#cccccc")
    axes.plot(rates, p50, "o", label="p50")
    axes.plot(rates, p95, "^", label="p95")
    for each, *position in zip(timed, rates, p50) if len(timed) > 1 else []:
        axes.annotate(
            each.result.point, position, xytext=(5, -3), textcoords="offset points", size=8
        )
    axes.set_xlabel("requests/s" + (" (numbers are points)" if len(timed) > 1 else ""))
    scale(axes, "x", rates)
    scale(axes, "y", p50 + p95, is_time=True)
    made.legend(loc="outside right upper")
    return svg(made)


def _stacked(
    names: list[str], rows: list[dict[str, float]], parts: tuple[str, ...], totals: bool
) -> str:
    """Each bar is a whole, since points may differ a thousandfold; `totals` says of how much.

    Without `totals` the rows are shares already, and what was not recorded stays blank.
    """
    made, axes = figure(0.9 + 0.24 * len(rows))
    sizes = np.array([[row.get(part) or 0 for part in parts] for row in rows], float)
    shares = sizes.clip(0)
    if totals:
        shares /= np.maximum(shares.sum(1, keepdims=True), 1e-30)
    for part, widths, ends in zip(parts, shares.T, shares.cumsum(1).T):
        if widths.any():
            axes.barh(range(len(rows)), widths, left=ends - widths, color=COLOURS[part], label=part)
    if totals:
        for row, total in enumerate(sizes.sum(1)):
            axes.text(1.01, row, duration(total), va="center")
    axes.set_yticks(range(len(rows)), names)
    axes.set(xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    made.legend(loc="outside upper center", ncols=len(parts), columnspacing=1)
    return svg(made)


def tune_charts(tuned: Tuned) -> Iterator[Chart]:
    """Each trial's rate against its latency, with the budget."""
    for percentile in dict.fromkeys(["p95", *tuned.budget_s]):
        yield f"Rate against {percentile}; numbers are trials", _search_chart(tuned, percentile)


def _search_chart(tuned: Tuned, percentile: str) -> str:
    def position(row: Row) -> tuple[float, float]:
        return getattr(row, f"{percentile}_s"), row.rate

    made, axes = figure(4)
    for outcome, (marker, colour) in _MARKS.items():
        if rows := [row for row in tuned.rows if row.outcome == outcome]:
            label = "a trial" if outcome == "kept" and not tuned.budget_s else outcome
            axes.plot(*zip(*map(position, rows)), marker, color=colour, label=label)
    for row in tuned.rows:
        axes.annotate(row.point, position(row), xytext=(5, -3), textcoords="offset points", size=8)
    for row in {row.point: row for row in tuned.finals + tuned.rivals}.values():
        if row.point == tuned.best_point:
            label = f"{'best' if tuned.met else 'nearest'}, measured afresh"
            axes.plot(*position(row), "*", color="#e69f00", markersize=16, zorder=1, label=label)
    latencies, rates = map(list, zip(*map(position, tuned.rows + tuned.finals)))
    if limit_s := tuned.budget_s.get(percentile):
        axes.axvline(limit_s, color="black", linestyle="--", label=f"budget, {duration(limit_s)}")
        latencies.append(limit_s)
    unit = "trained states/s" if tuned.rows[0].trained_per_s else "states/s"
    axes.set(xlabel=f"{percentile} of the latency", ylabel=unit)
    scale(axes, "x", latencies, is_time=True)
    scale(axes, "y", rates)
    made.legend(loc="outside right upper")
    return svg(made)
