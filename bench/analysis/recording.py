"""From recordings to a report, through the same statistics and findings as a run."""

import time
from collections import defaultdict
from typing import Any

import numpy as np

from bench.analysis.findings import catalogue
from bench.analysis.intervals import Intervals
from bench.analysis.metrics.spans import NAMED, intervals_of, summarise_spans
from bench.analysis.metrics.summary import Result, summarise
from bench.analysis.read.events import Events, Process, Slice
from bench.analysis.read.pairing import link
from bench.analysis.read.recordings import ON_DEVICE, Recording, Recordings
from bench.analysis.report import Report, View
from bench.errors import BadInput
from bench.store import tables
from bench.store.folder import FORMAT

_TRACE_REQUESTS = 100_000
# A span explains idle time if it holds this share of it, and batches all but cease during it.
_SHARE_OF_IDLE, _CEASED = 0.15, 0.2


def analyse_recordings(found: Recordings, skip: int, trace_requests: int | None) -> Report:
    processes = [_process(each) for each in found.processes]
    group = Events(processes, *link(found.processes, skip), found.wall_ns, None)
    if skip and len(group.requests) and not group.measured.any():
        raise BadInput(f"--skip {skip} leaves no request")
    result = {"point": 1, **summarise(group), "padding_share": None, "profile": None}
    _blank_unrecorded(result, group)
    result["idle_spans"] = _idle_spans(group, found.processes)
    result["notes"] = list(found.notes)
    unlinked = int((group.measured & (group.requests.batch < 0)).sum())
    if unlinked and len(group.batches):
        result["notes"].append(f"{unlinked:,} request(s) match no batch's key, and have no stages.")
    result["findings"] = catalogue.find(result, None)
    content = {
        "format": FORMAT,
        "command": "report",
        "swept": [],
        "complete": True,
        "started": time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(found.wall_ns // 10**9)),
        "skip": skip,
        "recordings": [
            {key: each.about[key] for key in ("host", "pid")}
            | {"name": each.name, "events": len(each.events), "dropped": each.dropped}
            | {"clock": "corrected" if each.fit else "uncorrected"}
            for each in found.processes
        ],
        "spans": summarise_spans(found.processes, skip),
        "benchmark_results": [result],
    }
    shown = _TRACE_REQUESTS if trace_requests is None else trace_requests
    return Report(content, [View.of("the recording", group, shown)])


def _process(recording: Recording) -> Process:
    events, fit = recording.events, recording.fit
    meta = {"host": recording.about["host"]}
    other_work = None
    if batches := [event for event in events if event.kind == tables.BATCH]:
        meta["device"] = batches[0].args.get("device", "unnamed")
        serving, threads = intervals_of(batches), {batch.thread for batch in batches}
        spans = [e for e in events if e.kind == tables.SPAN and e.thread in threads]
        times = np.array([(e.start, e.end) for e in spans]).reshape(-1, 2)
        apart = times[~serving.meets(*times.T)]
        other_work = Intervals(*apart.T) if len(apart) else None
    slices = [
        Slice(
            f"spans on {event.args['device']}" if event.kind in ON_DEVICE else event.thread,
            *(event.name, event.start, None if event.kind == tables.MARK else event.end),
            event.args | ({"idle": True} if event.kind == tables.IDLE_SPAN else {}),
        )
        for event in events
        if event.kind in NAMED
    ]
    if not fit:
        return Process(
            f"{recording.name} (uncorrected)", meta, None, 0, 0, 0, {}, slices, other_work
        )
    clock = (fit.offsets_ns[0], fit.drift, recording.bound_ns, fit.round_trip_ns)
    return Process(recording.name, meta, *clock, {}, slices, other_work)


def _blank_unrecorded(result: Result, group: Events) -> None:
    blank: dict[str, None] = {}
    if not any(group.processes[agent].other_work for agent in group.agents):
        blank |= {"host": None}
    if np.isnan(group.batches.first_read).all():
        blank |= {"filling": None, "no_requests": None}
    for each in [result, *(result["per_agent"] or [])]:
        if each["agent_time"]:
            each["agent_time"] |= blank


def _idle_spans(group: Events, recordings: list[Recording]) -> list[dict[str, Any]]:
    start, end = group.window
    busy = Intervals(group.batches.forward_start, group.batches.forward_end).within(start, end)
    if not busy.total:
        return []
    found: list[dict[str, Any]] = []
    for recording in recordings:
        by_name = defaultdict(list)
        for event in recording.events:
            if event.kind in (tables.SPAN, tables.DEVICE_SPAN):
                by_name[event.name].append(event)
        for name, events in by_name.items():
            own = intervals_of(events).within(start, end)
            during = busy.shared_with(own)
            has_ceased = during * (end - start) <= _CEASED * busy.total * own.total
            if has_ceased and own.total - during > _SHARE_OF_IDLE * (end - start - busy.total):
                share = (own.total - during) / (end - start)
                found.append({"process": recording.name, "name": name, "share": share})
    return sorted(found, key=lambda span: -span["share"])[:3]
