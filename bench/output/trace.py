"""trace.json: every point on one corrected timeline, with one process for each rank."""

import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Events, Process, Slice, rows_by
from bench.analysis.report import ResultsReport
from bench.analysis.result import emulation_of, simulated_devices, warnings_of
from bench.analysis.view import View
from bench.output.trace_events import TraceWriter, lanes
from bench.store.outputs import TRACE_STARTS
from bench.store.tables import ANNOTATION, API, CLOSE_REASONS, COPY, FAILURE_KINDS, KERNEL, OPERATOR

# Perfetto draws an arrow from one slice's end to another's start. So that it can leave a request's
# start and meet its end, each of those gets a slice of this length.
_TIP_NS = 1000
_SHORTEST_THINK_NS = 2000
_MOST_QUEUE_SAMPLES = 50_000  # of one point; past this, a queue shows every nth tick
_MOST_STALLS = 1000  # of one process and stage
_PROFILE_TRACKS = {
    ANNOTATION: "annotations",
    OPERATOR: "CPU operators",
    API: "CUDA API",
    KERNEL: "kernels",
    COPY: "copies",
}


def render_trace(report: ResultsReport) -> Iterator[str]:
    trace = TraceWriter()
    about = {
        "simulated": simulated_devices(report.results),
        "emulated": emulation_of(report.results),
        "warnings": warnings_of(report.results),
    }
    about = {key: value for key, value in about.items() if value}
    yield f'{TRACE_STARTS}{json.dumps(about)},"traceEvents":[\n'
    views = sorted([*report.views, *report.profiles], key=lambda view: view.excerpt.wall_ns)
    end_ns, separator = 0.0, ""
    for view in views:
        # Groups never overlap, even if the wall clock stepped between them.
        trace.shift_ns = max(view.excerpt.wall_ns - views[0].excerpt.wall_ns, end_ns)
        trace.shift_ns += _time_before_zero(view.excerpt)
        end_ns = trace.shift_ns + _length(view.excerpt)
        lines = _group(trace, view)
        while chunk := list(itertools.islice(lines, 10_000)):
            yield separator + ",\n".join(chunk)
            separator = ",\n"
    yield separator + ",\n".join(trace.names) + "\n]}\n"


def _length(events: Events) -> float:
    return max((each.end or 0 for each in events.processes[0].slices), default=0)


def _time_before_zero(events: Events) -> float:
    """A profile may begin before the recordings, and Perfetto drops what has a negative time."""
    profiles = [each.profiled for each in events.processes if each.profiled]
    return max([0.0, *(-float(profiled.start.min()) for profiled in profiles)])


def _group(trace: TraceWriter, view: View) -> Iterator[str]:
    events = view.excerpt
    for process in events.processes:
        trace.pid(process.name)
    if events.source == "run":
        track = trace.track("coordinator", "points")
        yield trace.slice(track, view.title, 0, _length(events))
        yield trace.slice(track, "measured window", *view.window)
    batch_tracks: list[str] = []
    yield from _batches(trace, events, batch_tracks)
    yield from _requests(trace, events, batch_tracks)
    yield from _failures(trace, events)
    yield from _robots(trace, events)
    yield from _stalls(trace, view)
    yield from _training(trace, events)
    for index, process in enumerate(events.processes):
        yield from _slices(trace, process, process.slices + _profiler_slices(events, index))
        for name, (times, values) in process.counters.items():
            for at, value in zip(times.tolist(), values.tolist()):
                yield trace.counter(process.name, name, at, value)
        if index in events.agents and events.served:
            yield from _queue_depth(trace, events, index)


def _stalls(trace: TraceWriter, view: View) -> Iterator[str]:
    """The stalls of the whole window, also where no requests are shown."""
    for each in view.stalls:
        track = trace.track(each.process, f"stalls in {each.stage}")
        for start, end in itertools.islice(zip(each.when.starts, each.when.ends), _MOST_STALLS):
            yield trace.slice(track, f"stall in {each.stage}", start, end)


def _robots(trace: TraceWriter, events: Events) -> Iterator[str]:
    """Each robot's queue and starved stretches, beside the requests that are shown."""
    if not (events.robots and len(events.requests)):
        return
    tick_ns, chunks = events.robots.tick_ns, events.robots.chunks
    ends = chunks.first_tick + chunks.ticks * tick_ns
    chunks = chunks.take(ends > events.requests.sent.min())
    step = int(chunks.actions.sum()) // _MOST_QUEUE_SAMPLES + 1
    columns = chunks.observer, chunks.game, chunks.first_tick, chunks.actions, chunks.ticks
    for observer, game, first, actions, ticks in zip(*(each.tolist() for each in columns)):
        process, played = events.processes[observer].name, min(actions, ticks)
        for tick in sorted({*range(0, played, step), played - 1} - {-1}):
            name, left = f"robot {game + 1}: actions left", actions - tick - 1
            yield trace.counter(process, name, first + tick * tick_ns, left)
        if ticks > actions:
            track, times = trace.track(process, f"robot {game + 1}"), (actions, ticks)
            start, end = (first + tick * tick_ns for tick in times)
            yield trace.slice(track, "starved", start, end, {"ticks": ticks - actions})


def _failures(trace: TraceWriter, events: Events) -> Iterator[str]:
    """A target's first failures, also where no requests are shown."""
    if not events.target:
        return
    failed, slices = events.target.failed, defaultdict(list)
    for row in np.argsort(failed.sent)[:_MOST_STALLS].tolist():
        name = f"failed: {FAILURE_KINDS[events.target.failure_kinds[row]]}"
        times = float(failed.sent[row]), float(failed.received[row])
        slices[int(failed.observer[row])].append(Slice("failed requests", name, *times))
    for observer, own in slices.items():
        yield from _slices(trace, events.processes[observer], own)


def _training(trace: TraceWriter, events: Events) -> Iterator[str]:
    """A run's steps, updates and blocked observers, beside the requests that are shown."""
    if not (events.training and len(events.requests)):
        return
    first, last = min(events.requests.sent.min(), events.window[0]), events.requests.received.max()

    def shown(starts: np.ndarray, ends: np.ndarray) -> list[int]:
        return list(np.flatnonzero((ends >= first) & (starts <= last)).tolist())

    steps, track = events.training.steps, trace.track("learner", "steps")
    for n in shown(steps.start, steps.end):
        args = {"states": int(steps.states[n])}
        yield trace.slice(track, "train", steps.start[n], steps.trained[n], args)
        yield trace.slice(track, "publish", steps.trained[n], steps.end[n], {"version": n + 1})
    for process in events.processes:
        for title, name, times in (
            ("updates", "update", process.updates),
            ("blocked", "blocked on the learner", process.blocked),
        ):
            if times and (when := Intervals(*times)).total:
                for n in shown(when.starts, when.ends):
                    track = trace.track(process.name, title)
                    yield trace.slice(track, name, when.starts[n], when.ends[n])


def _numbered(title: str, lane: int) -> str:
    return f"{title} ({lane + 1})" if lane else title


def _batches(trace: TraceWriter, events: Events, tracks: list[str]) -> Iterator[str]:
    tracks += [""] * len(events.batches)
    for agent, info in events.agents.items():
        process = events.processes[agent]
        rows = np.flatnonzero(events.batches.agent == agent)
        own = {name: column[rows].tolist() for name, column in vars(events.batches).items()}
        device = f"simulated {info.description}" if info.is_simulated else f"device {info.name}"
        lane_of = lanes(own["closed"], own["done"]), lanes(own["forward_start"], own["forward_end"])
        for i, row in enumerate(rows.tolist()):
            size = own["states"][i]
            args = {"states": size, "requests": own["requests"][i]}
            if own["reason"][i] >= 0:
                args["reason"] = CLOSE_REASONS[own["reason"][i]]
            if own["padded"][i] != size:
                args["padded"] = own["padded"][i]
            args |= _model_of(events, row)
            tracks[row] = trace.track(process.name, _numbered("batches", lane_of[0][i]))
            yield trace.slice(
                tracks[row], f"batch of {size}", own["closed"][i], own["done"][i], args
            )
            track = trace.track(process.name, _numbered(device, lane_of[1][i]))
            times = own["forward_start"][i], own["forward_end"][i]
            yield trace.slice(track, "forward", *times, {"states": size})


def _model_of(events: Events, batch: int) -> dict[str, object]:
    """Which model and weights ran that batch, where an agent may have several."""
    batches = events.batches
    names = events.agents[batches.agent[batch]].models
    if not names:
        return {"version": int(batches.version[batch])} if events.training else {}
    return {"model": names.get(batches.model[batch]), "version": int(batches.version[batch])}


def _requests(trace: TraceWriter, events: Events, batch_tracks: list[str]) -> Iterator[str]:
    requests, closed = events.requests, events.batches.closed.tolist()
    games = np.unique(np.column_stack([requests.observer, requests.game]), axis=0).tolist()
    has_games = any(game for _, game in games)
    tracks = {
        (observer, game): trace.track(
            events.processes[observer].name, f"requests {game + 1}" if has_games else "requests"
        )
        for observer, game in games
    }
    episodes: dict[int, int] = {}
    think = "emulated think" if events.setup.emulated_workers else "think"
    names = ("observer", "game", "episode", "batch", "states", "think_start", "due", "sent")
    columns = (getattr(requests, name).tolist() for name in (*names, "received"))
    for observer, game, episode, batch, states, think_start, due, sent, received in zip(*columns):
        track = tracks[observer, game]
        if events.source == "run" and episode > episodes.get(observer, -1):
            episodes[observer] = episode
            # Past the tip, or Perfetto would hang the arrow on this mark.
            yield trace.mark(track, f"episode {episode + 1}", sent + _TIP_NS + 1)
        if sent - think_start >= _SHORTEST_THINK_NS:
            yield trace.slice(track, think, think_start, sent)
        args = {"states": states} if states > 1 else {}
        if batch >= 0:
            args |= _model_of(events, batch)
        if sent > due:
            args["backlog_us"] = (sent - due) / 1e3
        yield trace.slice(track, "request", sent, received, args)
        # A clock's error can put a batch outside its request, and then no arrow can be drawn.
        if batch >= 0 and sent + _TIP_NS < closed[batch] < received - _TIP_NS - 1:
            yield trace.slice(track, "send request", sent, sent + _TIP_NS)
            yield trace.slice(track, "receive reply", received - _TIP_NS, received)
            yield from trace.arrow(
                (track, sent + _TIP_NS // 2),
                (batch_tracks[batch], closed[batch] + 1),
                (track, received - _TIP_NS // 2),
            )


def _queue_depth(trace: TraceWriter, events: Events, agent: int) -> Iterator[str]:
    own = (events.of_batch(events.batches.agent) == agent) & np.isfinite(events.requests.read)
    times = np.append(events.requests.read[own], events.of_batch(events.batches.closed)[own])
    moments, which = np.unique(times, return_inverse=True)
    depths = np.cumsum(np.bincount(which, np.repeat([1, -1], own.sum()), len(moments)))
    for at, depth in zip(moments.tolist(), depths.tolist()):
        yield trace.counter(events.processes[agent].name, "queue depth", at, depth)


def _profiler_slices(events: Events, index: int) -> list[Slice]:
    """A track for each kind and thread or stream. A run's appear only in the batches shown."""
    profiled = events.processes[index].profiled
    if profiled and events.source == "run":
        own = events.batches.agent == index
        first = events.batches.closed[own].min(initial=math.inf)
        last = events.batches.done[own].max(initial=-math.inf)
        profiled = profiled.take((profiled.start >= first) & (profiled.start <= last))
    if not profiled:
        return []
    slices = []
    for kind, title in _PROFILE_TRACKS.items():
        of_kind = profiled.take(profiled.kind == kind)
        for number, (_, rows) in enumerate(rows_by(of_kind.thread)):
            unit = "stream" if kind in (KERNEL, COPY) else "thread"
            track = f"{title}, {unit} {number + 1}" if number else title
            columns = (of_kind.name[rows], of_kind.start[rows], of_kind.end[rows])
            slices += [Slice(track, *row) for row in zip(*(each.tolist() for each in columns))]
    return slices


def _slices(trace: TraceWriter, process: Process, slices: list[Slice]) -> Iterator[str]:
    by_track = defaultdict(list)
    for each in slices:
        by_track[each.track].append(each)
    for title, own in by_track.items():
        ends = [each.start if each.end is None else each.end for each in own]
        for each, lane in zip(own, lanes([each.start for each in own], ends)):
            track = trace.track(process.name, _numbered(title, lane))
            if each.end is None:
                yield trace.mark(track, each.name, each.start, each.args)
            else:
                yield trace.slice(track, each.name, each.start, each.end, each.args)
