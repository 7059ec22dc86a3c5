"""Which of a program's spans keep a server from serving, and which keep its device busy."""

from dataclasses import dataclass

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.events import rows_by
from bench.analysis.read.recordings import Recording
from bench.store import tables


@dataclass(frozen=True)
class DeviceWork:
    """All spans of one name and process that ran on a server's device."""

    process: str
    name: str
    when: Intervals


def device_of(server: Recording) -> str | None:
    """The device that a process runs its batches on, or None if it runs none."""
    if server.server:
        return server.server.header.device if len(server.server.tables.get("batches", ())) else None
    devices = server.columns.device[server.columns.rows(tables.BATCH)]
    if not len(devices):
        return None
    return server.vocabulary.devices[devices[0]] if devices[0] >= 0 else "unnamed"


def other_work(server: Recording) -> Intervals | None:
    """The spans of the serving threads that lie outside their batches."""
    events = server.columns
    batches, spans = events.rows(tables.BATCH), events.rows(tables.SPAN)
    if not server.server:  # an agent's only spans are its updates
        spans = spans[np.isin(events.thread[spans], events.thread[batches])]
    serving = Intervals(events.start[batches], events.end[batches])
    apart = spans[~serving.meets(events.start[spans], events.end[spans])]
    return Intervals(events.start[apart], events.end[apart]) if len(apart) else None


def work_on_device_of(server: Recording, processes: list[Recording]) -> list[DeviceWork]:
    device = device_of(server)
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
