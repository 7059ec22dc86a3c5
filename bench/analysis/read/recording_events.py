"""From recordings to the same `Events` that a run gives."""

from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.blocked import with_blocked_time
from bench.analysis.read.events import (
    Batches,
    Correction,
    DeviceInfo,
    Events,
    Process,
    Requests,
    Setup,
    rows_by,
)
from bench.analysis.read.pairing import pair
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.read.server_tables import AgentTables
from bench.analysis.read.servers import Servers, read_servers
from bench.analysis.result import Unpaired, Window
from bench.errors import BadInput
from bench.plan.settings import Role
from bench.store import tables
from bench.store.chunks import RecordedSettings


@dataclass(frozen=True)
class DeviceWork:
    """All spans of one name and process that ran on a server's device."""

    process: str
    name: str
    when: Intervals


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
    on_devices = [_work_on_device_of(each, found.processes) for each in found.processes]
    events = Events(
        source="server" if servers.settings and not has_own_events else "recording",
        setup=_setup(list(servers.settings.values())),
        processes=[_process(*each) for each in zip(found.processes, on_devices)],
        requests=requests,
        batches=batches,
        wall_ns=found.wall_ns,
    )
    events = with_blocked_time(events, found.processes)
    ends_early = paired.outlives_servers or servers.ends_early
    window, end = _window(events, [] if ends_early else found.processes) or (None, 0)
    notes = (*found.notes, *servers.notes, *_notes_on_pairing(paired.batches, paired.unpaired))
    return RecordedEvents(
        events=replace(events, notes=notes, lasts_until=end),
        window=window,
        unpaired=Unpaired(
            requests=paired.unpaired.requests,
            receipts=paired.unpaired.receipts,
            batch_keys=paired.unpaired.batch_keys + servers.without_client,
        ),
        device_work={index: on_devices[index] for index in events.agents},
        servers=servers,
    )


def _setup(servers: list[RecordedSettings]) -> Setup:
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
    fit, device = recording.fit, _device_of(recording)
    clock = Correction(is_corrected=False)
    if fit:
        clock = Correction(
            True, fit.offsets_ns[0], fit.drift, recording.bound_ns, fit.round_trip_ns
        )
    role: Role | Literal["recorded"] = "recorded"
    if recording.server:
        role = "agent" if isinstance(recording.server, AgentTables) else "observer"
    models = recording.server.models if recording.server else {}
    return Process(
        name=recording.title,
        role=role,
        host=recording.header.host,
        device=None if device is None else DeviceInfo(device, models=models),
        clock=clock,
        other_work=None if device is None else _other_work(recording),
        device_work=Intervals.union([each.when for each in on_device]) if on_device else None,
    )


def _device_of(server: Recording) -> str | None:
    """The device that a process runs its batches on, or None if it runs none."""
    if server.server:
        own = server.server
        return own.device if isinstance(own, AgentTables) and len(own.tables["batches"]) else None
    devices = server.columns.device[server.columns.rows(tables.BATCH)]
    if not len(devices):
        return None
    return server.vocabulary.devices[devices[0]] if devices[0] >= 0 else "unnamed"


def _other_work(server: Recording) -> Intervals | None:
    """The spans of the serving threads that lie outside their batches."""
    events = server.columns
    batches, spans = events.rows(tables.BATCH), events.rows(tables.SPAN)
    if not server.server:  # an agent's only spans are its updates
        spans = spans[np.isin(events.thread[spans], events.thread[batches])]
    serving = Intervals(events.start[batches], events.end[batches])
    apart = spans[~serving.meets(events.start[spans], events.end[spans])]
    return Intervals(events.start[apart], events.end[apart]) if len(apart) else None


def _work_on_device_of(server: Recording, processes: list[Recording]) -> list[DeviceWork]:
    device = _device_of(server)
    if device is None:
        return []
    wanted, found = _identity(server, device), []
    for process in processes:
        events, vocabulary = process.columns, process.vocabulary
        same = [
            n for n, name in enumerate(vocabulary.devices) if _identity(process, name) == wanted
        ]
        if not same:
            continue
        spans = _timed_spans(process, same)
        for name, rows in rows_by(events.name[spans]):
            when = Intervals(events.start[spans[rows]], events.end[spans[rows]])
            found.append(DeviceWork(process.name, vocabulary.names[name], when))
    return found


def _timed_spans(process: Recording, devices: list[int]) -> np.ndarray:
    """Each span's row with the device's own times, if it has one, and else with the host's."""
    events = process.columns
    spans = events.rows(tables.SPAN)
    spans = spans[np.isin(events.device[spans], devices)]
    # A span around its own thread's batches is the serving itself, with all its waiting.
    batches = events.rows(tables.BATCH)
    is_serving = np.zeros(len(spans), bool)
    for thread, rows in rows_by(events.thread[batches]):
        own = events.thread[spans] == thread
        starts = events.start[batches[rows]]
        first, last = (np.searchsorted(starts, at[spans[own]]) for at in (events.start, events.end))
        is_serving[own] = last > first
    return events.timed_on_device(spans[~is_serving], tables.DEVICE_SPAN)


def _identity(process: Recording, device: str) -> tuple[str, ...]:
    """Equal for two names of one device. A GPU belongs to a host; the CPU is each process's own."""
    kind, _, index = device.partition(":")
    if kind == "cpu":
        return process.header.id, kind
    index = index or "0"
    if kind == "cuda" and index.isdecimal() and process.header.visible_devices:
        visible = process.header.visible_devices.replace(" ", "").split(",")
        index = dict(zip(map(str, range(len(visible))), visible)).get(index, index)
    return process.header.host, kind, index
