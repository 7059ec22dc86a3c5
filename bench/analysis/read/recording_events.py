"""From recordings to the same `Events` that a run gives."""

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import Correction, DeviceInfo, Events, Process, Setup, Slice
from bench.analysis.read.iterations import NAMED, intervals_of
from bench.analysis.read.pairing import link
from bench.analysis.read.recordings import ON_DEVICE, Event, Recording, Recordings
from bench.errors import BadInput
from bench.store import tables


def events_of(found: Recordings, skip: int) -> Events:
    requests, batches = link(found.processes, skip)
    measured = requests.episode >= 0
    if skip and len(requests) and not measured.any():
        raise BadInput(f"--skip {skip} leaves no request")
    notes = list(found.notes)
    unpaired = int((measured & (requests.batch < 0)).sum())
    if unpaired and len(batches):
        notes.append(f"{unpaired:,} request(s) match no batch's key, and have no stages.")
    return Events(
        source="recording",
        setup=Setup(),
        processes=[_process(each) for each in found.processes],
        requests=requests,
        batches=batches,
        wall_ns=found.wall_ns,
        notes=tuple(notes),
    )


def _process(recording: Recording) -> Process:
    events, fit = recording.events, recording.fit
    batches = [event for event in events if event.kind == tables.BATCH]
    clock = Correction(is_corrected=False)
    if fit:
        clock = Correction(
            True, fit.offsets_ns[0], fit.drift, recording.bound_ns, fit.round_trip_ns
        )
    return Process(
        name=recording.name if fit else f"{recording.name} (uncorrected)",
        role="recorded",
        host=recording.header.host,
        device=DeviceInfo(batches[0].args.get("device", "unnamed")) if batches else None,
        clock=clock,
        slices=[_slice(event) for event in events if event.kind in NAMED],
        other_work=_other_work(events, batches),
    )


def _other_work(events: list[Event], batches: list[Event]) -> Intervals | None:
    """The spans of the serving threads that lie outside their batches."""
    threads = {batch.thread for batch in batches}
    spans = [e for e in events if e.kind == tables.SPAN and e.thread in threads]
    times = np.array([(e.start, e.end) for e in spans]).reshape(-1, 2)
    apart = times[~intervals_of(batches).meets(*times.T)]
    return Intervals(*apart.T) if len(apart) else None


def _slice(event: Event) -> Slice:
    return Slice(
        track=f"spans on {event.args['device']}" if event.kind in ON_DEVICE else event.thread,
        name=event.name,
        start=event.start,
        end=None if event.kind == tables.MARK else event.end,
        args=event.args | {"idle": True} if event.kind == tables.IDLE_SPAN else event.args,
    )
