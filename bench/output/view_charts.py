"""The pictures of report.html that look inside a point: distributions, and the timeline."""

from collections.abc import Iterator

import numpy as np
from matplotlib.ticker import FuncFormatter, MaxNLocator, PercentFormatter

from bench.analysis.read.events import Events
from bench.analysis.units import duration
from bench.analysis.view import View
from bench.output.charts import COLOURS, MOST_IN_LEGEND, Chart, figure, scale, short, svg

_MOST_TIMELINES, _MOST_ROWS, _BATCHES_SHOWN, _SLICES_SHOWN = 4, 16, 8, 40
_Bars = dict[tuple[str, str], list[tuple[float, float]]]  # by row and kind


def view_charts(views: list[View], names: list[str]) -> Iterator[Chart]:
    if sized := {name: view for name, view in zip(names, views) if view.batch_sizes[0].any()}:
        yield "Batch sizes, in states", _batch_sizes(sized)
    if timed := {name: view for name, view in zip(names, views) if len(view.latency_s[0])}:
        yield "The distribution of latency", _latencies(timed)
    for view in views if len(views) <= _MOST_TIMELINES else [views[0], views[-1]]:
        if bars := _serving_bars(view.excerpt) or _span_bars(view.excerpt):
            yield f"A stretch of the timeline: {view.title}", _timeline(bars)


def _batch_sizes(views: dict[str, View]) -> str:
    made, axes = figure(2.2 if len(views) == 1 else 0.9 + 0.24 * len(views))
    largest = max(int(view.batch_sizes[0].max()) for view in views.values())
    if len(views) == 1:
        sizes, counts = next(iter(views.values())).batch_sizes
        step = -(-largest // 64)
        edges = np.arange(0.5, largest + step, step)
        axes.hist(sizes, edges, weights=counts / counts.sum(), rwidth=0.85)
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylabel("of batches")
        return svg(made)
    for row, view in enumerate(views.values()):
        sizes, counts = view.batch_sizes
        axes.scatter(sizes, [row] * len(sizes), 4 + 140 * counts / counts.sum(), "C0", alpha=0.7)
    scale(axes, "x", [1, largest])
    axes.set_yticks(range(len(views)), list(views))
    axes.set(ylim=(len(views) - 0.4, -0.6), xlabel="states; a dot's area is its share of batches")
    return svg(made)


def _latencies(views: dict[str, View]) -> str:
    is_few = len(views) <= MOST_IN_LEGEND
    made, axes = figure(3 if is_few else 0.9 + 0.24 * len(views))
    shown: list[float] = []
    for row, (name, view) in enumerate(views.items()):
        values, shares = view.latency_s
        low, first, middle, third, high = np.interp((0.01, 0.25, 0.5, 0.75, 0.99), shares, values)
        shown += [low, high]
        if is_few:
            axes.plot(values, shares, label=name)
        else:
            axes.hlines([row] * 2, [low, first], [high, third], "C0", linewidths=[1, 5])
            axes.plot(middle, row, "|", color="black")
    scale(axes, "x", shown, is_time=True)
    if is_few:
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        axes.set_ylabel("of requests are faster")
        if len(views) > 1:
            made.legend(loc="outside right upper")
    else:
        axes.set_yticks(range(len(views)), list(views))
        axes.set(ylim=(len(views) - 0.4, -0.6), xlabel="p1 to p99, p25 to p75, and p50")
    return svg(made)


def _serving_bars(events: Events) -> _Bars:
    batches, requests, bars = events.batches, events.requests, _Bars()
    if len(batches):
        closed = np.sort(batches.closed)[len(batches) // 2 :][: _BATCHES_SHOWN * len(events.agents)]
        start, end = closed[0], batches.done[batches.closed <= closed[-1]].max()
    elif events.target and len(requests):
        start = np.median(requests.sent)
        end = start + _BATCHES_SHOWN * np.median(requests.received - requests.think_start)
    else:
        return bars

    def add(process: int, kind: str, starts: np.ndarray, ends: np.ndarray) -> None:
        starts, ends = np.maximum(starts, start), np.minimum(ends, end)
        if (seen := ends > starts).any():
            bars[events.processes[process].name, kind] = list(zip(starts[seen], ends[seen]))

    for observer in np.unique(requests.observer)[:_MOST_ROWS].tolist():
        own = requests.observer == observer
        if events.served or events.target:
            add(observer, "request", requests.sent[own], requests.received[own])
        add(observer, "think", requests.think_start[own], requests.sent[own])
    for agent in list(events.agents)[:_MOST_ROWS]:
        own = batches.agent == agent
        add(agent, "host", batches.closed[own], batches.done[own])
        add(agent, "forward", batches.forward_start[own], batches.forward_end[own])
    return bars


def _span_bars(events: Events) -> _Bars:
    spans = sorted(
        (each.start, each.end, process.name, each.name)
        for process in events.processes[:_MOST_ROWS]
        for each in process.slices
        if each.end is not None and events.source != "run"
    )
    bars = _Bars()
    for start, end, process, name in spans[len(spans) // 2 :][:_SLICES_SHOWN]:
        bars.setdefault((process, name), []).append((start, end))
    return bars


def _timeline(bars: _Bars) -> str:
    rows = list(dict.fromkeys(row for row, _ in bars))
    made, axes = figure(1 + 0.24 * len(rows))
    origin = min(start for own in bars.values() for start, _ in own)
    colours = COLOURS | {"request": COLOURS["to_agent"], "think": COLOURS["queue"]}
    kinds = list(dict.fromkeys(kind for _, kind in bars))
    handles = {}
    for (row, kind), own in bars.items():
        handles[short(kind, 20)] = axes.broken_barh(
            [((start - origin) / 1e9, (end - start) / 1e9) for start, end in own],
            (rows.index(row) - 0.4, 0.8),
            facecolor=colours.get(kind, f"C{kinds.index(kind)}"),
            edgecolor="white",
            linewidth=0.4,
        )
    axes.set_yticks(range(len(rows)), [short(row) for row in rows])
    axes.set(ylim=(len(rows) - 0.4, -0.6), xlim=(0, None))
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: duration(value)))
    made.legend(handles.values(), handles, loc="outside upper center", ncols=min(len(handles), 6))
    return svg(made)
