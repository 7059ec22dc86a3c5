"""From recordings to the same `Events` that a run gives."""

from dataclasses import dataclass, replace

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.device_work import DeviceWork, device_of, other_work, work_on_device_of
from bench.analysis.read.events import Correction, DeviceInfo, Events, Process, Setup
from bench.analysis.read.pairing import pair
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.result import Unpaired, Window
from bench.errors import BadInput
from bench.store import tables


@dataclass(frozen=True)
class RecordedEvents:
    events: Events
    window: Window | None  # None without requests and batches
    unpaired: Unpaired
    device_work: dict[int, list[DeviceWork]]  # by the index of the server whose device it is on


def events_of(found: Recordings, skip: int) -> Events:
    return read_events(found, skip).events


def read_events(found: Recordings, skip: int) -> RecordedEvents:
    paired = pair(found.processes, skip)
    if skip and len(paired.requests) and not (paired.requests.episode >= 0).any():
        raise BadInput(f"--skip {skip} leaves no request")
    on_devices = [work_on_device_of(each, found.processes) for each in found.processes]
    events = Events(
        source="recording",
        setup=Setup(),
        processes=[_process(*each) for each in zip(found.processes, on_devices)],
        requests=paired.requests,
        batches=paired.batches,
        wall_ns=found.wall_ns,
    )
    window = _window(events, [] if paired.outlives_servers else found.processes)
    notes = (*found.notes, *_remarks(events, paired.unpaired))
    events = replace(events, notes=notes, lasts_until=window[1] if window else 0)
    device_work = {index: on_devices[index] for index in events.agents}
    return RecordedEvents(events, window[0] if window else None, paired.unpaired, device_work)


def _window(events: Events, processes: list[Recording]) -> tuple[Window, float] | None:
    """Work that follows the last batch, such as training, belongs to the round that it ends."""
    start, end = events.window
    if end <= start:
        return None
    first, last = ("request", "reply") if events.measured.any() else ("batch", "batch")
    for process in processes if len(events.batches) else []:
        own = process.columns
        spans = own.rows(tables.SPAN, tables.DEVICE_SPAN)
        spans = spans[(own.host_start[spans] > start) & (own.end[spans] > end)]
        spans = spans[~np.isin(own.name[spans], own.name[own.rows(tables.IDLE_SPAN)])]
        if len(spans):
            row = spans[own.end[spans].argmax()]
            end, last = float(own.end[row]), f"`{process.vocabulary.names[own.name[row]]}`"
    return Window(start / 1e9, end / 1e9, first, last), end


def _remarks(events: Events, unpaired: Unpaired) -> list[str]:
    notes, batches = [], events.batches
    if unpaired.requests:
        notes.append(f"{unpaired.requests:,} request(s) match no batch's key, and have no stages.")
    if unpaired.batch_keys:
        notes.append(f"{unpaired.batch_keys:,} key(s) of batches lie in no request of that key.")
    if unpaired.receipts:
        notes.append(f"{unpaired.receipts:,} receipt(s) are followed by no batch of their own.")
    if unsized := int((batches.states == 0).sum()):
        notes.append(f"{unsized:,} batch(es) have neither keys nor `states=`, and count as empty.")
    if len(batches) and np.isnan(batches.first_read).all():
        notes.append(
            "No batch has a receipt, so `no_requests` is all the time between batches that no span "
            "explains."
        )
    return notes


def _process(recording: Recording, on_device: list[DeviceWork]) -> Process:
    fit, device = recording.fit, device_of(recording)
    clock = Correction(is_corrected=False)
    if fit:
        clock = Correction(
            True, fit.offsets_ns[0], fit.drift, recording.bound_ns, fit.round_trip_ns
        )
    return Process(
        name=recording.name if fit else f"{recording.name} (uncorrected)",
        role="recorded",
        host=recording.header.host,
        device=None if device is None else DeviceInfo(device),
        clock=clock,
        other_work=None if device is None else other_work(recording),
        device_work=Intervals.union([each.when for each in on_device]) if on_device else None,
    )
