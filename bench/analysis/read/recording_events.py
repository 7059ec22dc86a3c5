"""From recordings to the same `Events` that a run gives."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.device_work import DeviceWork, device_of, other_work, work_on_device_of
from bench.analysis.read.events import (
    Batches,
    Correction,
    DeviceInfo,
    Events,
    Process,
    Requests,
    Setup,
)
from bench.analysis.read.pairing import pair
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.read.servers import Servers, read_servers
from bench.analysis.result import Unpaired, Window
from bench.errors import BadInput
from bench.plan.settings import Role
from bench.store import tables
from bench.store.chunks import ServerSettings


@dataclass(frozen=True)
class RecordedEvents:
    events: Events
    window: Window | None  # None without requests and batches
    unpaired: Unpaired
    device_work: dict[int, list[DeviceWork]]  # by the index of the server whose device it is on
    servers: Servers = field(default_factory=Servers)


def read_events(found: Recordings, skip: int) -> RecordedEvents:
    paired = pair(found.processes, skip)
    servers = read_servers(found, len(paired.batches), skip)
    has_own_events = len(paired.requests) or len(paired.batches)
    requests, batches = paired.requests, paired.batches
    if servers.requests:
        requests = Requests.join([dict(vars(requests)), *servers.requests])
    if servers.batches:
        batches = Batches.join([dict(vars(batches)), *servers.batches])
    if has_own_events and servers.requests:
        requests.replied[:] = np.nan  # all requests must be cut into the same stages
    if skip and len(requests) and not (requests.episode >= 0).any():
        raise BadInput(f"--skip {skip} leaves no request")
    on_devices = [work_on_device_of(each, found.processes) for each in found.processes]
    events = Events(
        source="server" if servers.settings and not has_own_events else "recording",
        setup=_setup(list(servers.settings.values())),
        processes=[_process(*each) for each in zip(found.processes, on_devices)],
        requests=requests,
        batches=batches,
        wall_ns=found.wall_ns,
    )
    ends_early = paired.outlives_servers or servers.ends_early
    window, end = _window(events, [] if ends_early else found.processes) or (None, 0)
    notes = (*found.notes, *servers.notes, *_notes_on_pairing(paired.batches, paired.unpaired))
    return RecordedEvents(
        events=replace(events, notes=notes, lasts_until=end),
        window=window,
        unpaired=Unpaired(
            requests=paired.unpaired.requests + servers.without_agent,
            receipts=paired.unpaired.receipts,
            batch_keys=paired.unpaired.batch_keys + servers.without_client,
        ),
        device_work={index: on_devices[index] for index in events.agents},
        servers=servers,
    )


def _setup(servers: list[ServerSettings]) -> Setup:
    """A setting in which the servers differ is unknown."""
    transports, limits = {each.transport for each in servers}, {each.max_batch for each in servers}
    return Setup(
        transport=transports.pop() if len(transports) == 1 else None,
        max_batch=limits.pop() if len(limits) == 1 else None,
        overlaps=any(each.overlap for each in servers),
    )


def _window(events: Events, processes: list[Recording]) -> tuple[Window, float] | None:
    """The window and its end, extended over work after the last batch, such as training."""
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


def _notes_on_pairing(batches: Batches, unpaired: Unpaired) -> list[str]:
    notes = []
    if unpaired.requests:
        notes.append(
            f"{unpaired.requests:,} request(s) match no batch, and have no stages. Does the server "
            "pass the same keys to `timeline.batch`?"
        )
    if unpaired.batch_keys:
        notes.append(
            f"{unpaired.batch_keys:,} batched key(s) match no recorded request. Does every worker "
            "call `timeline.start`?"
        )
    if unpaired.receipts:
        notes.append(f"{unpaired.receipts:,} key(s) of `timeline.received` match no later batch.")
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
    role: Role | Literal["recorded"] = "recorded"
    if recording.server:
        role = "agent" if recording.server.header.settings else "observer"
    return Process(
        name=recording.title,
        role=role,
        host=recording.header.host,
        device=None if device is None else DeviceInfo(device),
        clock=clock,
        other_work=None if device is None else other_work(recording),
        device_work=Intervals.union([each.when for each in on_device]) if on_device else None,
    )
