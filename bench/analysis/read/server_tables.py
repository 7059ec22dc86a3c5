"""From the chunks of a server's agent to its tables, and to a recording for each client process."""

from dataclasses import dataclass

import numpy as np
from msgspec import structs

from bench.analysis.read.events import rows_by
from bench.analysis.read.recording_files import ProcessFiles
from bench.errors import Damaged
from bench.store import chunks, tables
from bench.store.archive import Archive
from bench.store.chunks import RecordedProcess, RecordedSettings, ServerStamps
from bench.store.tables import Tables

_NUMBER_BITS = 40  # of a request's key; the rest hold its connection
_ROUND_NS = 2_000_000_000  # a client's clock is fitted to its quickest request in each such time
_OF_THE_CLIENT, _OF_THE_BATCH = ("sent", "received", "waited_us"), ("model", "version", "failed")
# `row` is the request's row in `served`, and `game` numbers the process's slots.
_REQUESTS = ("row", "key", "game", *_OF_THE_CLIENT, "states", *_OF_THE_BATCH)


@dataclass(frozen=True)
class AgentTables:
    """If an agent lost stamps, these are only its longest series of batches without a gap.

    Across a gap, nobody could tell its work from its waiting.
    """

    settings: RecordedSettings
    device: str
    models: dict[int, str]
    tables: Tables  # `served` and `batches`
    batches_before: int  # how many are missing or left out, on each side
    batches_after: int
    batches_deleted: int  # of those before, by `record_mb`


@dataclass(frozen=True)
class ClientTables:
    """What one process saw of its requests to one agent, on its own clock."""

    agent_id: str
    models: dict[int, str]
    tables: Tables  # `requests`, by connection and number


ServerTables = AgentTables | ClientTables


def with_clients(agent: ProcessFiles) -> list[tuple[ProcessFiles, ServerTables]]:
    """The agent first. Its chunks are emptied, to save memory."""
    found = agent.server_chunks
    kept, total = _longest_series(found)
    own = {kind: np.concatenate([each.tables[kind] for each in kept]) for kind in kept[0].tables}
    stamps = np.concatenate([each.tables["client_stamps"] for each in found])
    clients = {client.connection: client for each in found for client in each.header.clients}
    models = {number: name for each in kept for number, name in each.header.models}
    last, before = found[-1].header, kept[0].header.batches_before
    found.clear()
    log = {kind: own[kind] for kind in ("served", "batches")}
    after, deleted = total - before - len(own["batches"]), min(last.batches_deleted, before)
    result: list[tuple[ProcessFiles, ServerTables]] = [
        (agent, AgentTables(last.settings, last.device, models, log, before, after, deleted))
    ]
    requests = _join(own, stamps)
    connections, which = np.unique(requests["key"] >> _NUMBER_BITS, return_inverse=True)
    if not clients.keys() >= set(connections.tolist()):
        raise Damaged(agent.path, "it has stamps of a client that it does not name")
    senders = [clients[each] for each in connections.tolist()]
    processes = {key: n for n, key in enumerate(sorted({_process_of(c) for c in senders}))}
    slots = np.array([(c.model << _NUMBER_BITS) + c.slot for c in senders], np.int64)[which]
    process_of = np.array([processes[_process_of(each)] for each in senders], int)[which]
    for (_, rows), process in zip(rows_by(process_of), processes):
        mine = requests[rows]
        mine["game"] = np.unique(slots[rows], return_inverse=True)[1]
        file = _file_of_client(agent, process, len(result), mine, own["served"][mine["row"]])
        result.append((file, ClientTables(agent.header.id, models, {"requests": mine})))
    return result


def _process_of(client: chunks.ServedClient) -> tuple[str, str, int]:
    return client.host, client.clock_host, client.pid


def _longest_series(found: list[ServerStamps]) -> tuple[list[ServerStamps], int]:
    """The chunks of the most batches without a gap, and how many batches ran in all."""
    series: list[list[ServerStamps]] = []
    total = -1
    for chunk in found:
        if chunk.header.batches_before != total:
            series.append([])
        series[-1].append(chunk)
        total = chunk.header.batches_before + len(chunk.tables["batches"])
    return max(series, key=lambda own: sum(len(each.tables["batches"]) for each in own)), total


def _join(own: Tables, stamps: np.ndarray) -> np.ndarray:
    """The clients' stamps whose requests are among those served, by connection and number."""
    served, batches = own["served"], own["batches"]
    served_keys = (served["slot"] << _NUMBER_BITS) + own["numbers"]["number"]
    stamps = stamps[(stamps["sent"] > 0) & (stamps["received"] >= stamps["sent"])]
    keys, rows, stamp_rows = np.intersect1d(
        served_keys, (stamps["connection"] << _NUMBER_BITS) + stamps["number"], return_indices=True
    )
    requests = np.zeros(len(keys), tables.dtype_of(_REQUESTS))
    requests["row"], requests["key"], requests["states"] = rows, keys, served["states"][rows]
    for name in _OF_THE_CLIENT:
        requests[name] = stamps[name][stamp_rows]
    batch_of = np.repeat(np.arange(len(batches)), batches["requests"])[rows]
    for name in _OF_THE_BATCH:
        requests[name] = batches[name][batch_of]
    return requests


def _file_of_client(
    agent: ProcessFiles,
    process: tuple[str, str, int],
    number: int,
    requests: np.ndarray,
    served: np.ndarray,
) -> ProcessFiles:
    """As if that process had written a recording of its own."""
    (host, clock_host, pid), first, header = process, requests["sent"].argmin(), agent.header
    described = RecordedProcess(
        id=f"{header.id}-{number}",
        name="client",
        host=host,
        clock_host=clock_host,
        pid=pid,
        listens=False,
        keep_last=None,
        started_ns=int(requests["sent"][first]),
        started_wall_ns=header.started_wall_ns + int(served["read"][first]) - header.started_ns,
    )
    chunk = chunks.make_chunk([], [], described, total=0)
    if clock_host != header.clock_host:
        chunk.tables["probes"] = _as_probes(requests, served)
        agent.header = structs.replace(header, listens=True)
    own = structs.replace(
        chunk.header, flushed_ns=int(requests["received"].max()), flushed_wall_ns=None
    )
    file = ProcessFiles(agent.path)
    file.add(Archive(own, chunk.tables))
    return file


def _as_probes(requests: np.ndarray, served: np.ndarray) -> np.ndarray:
    """Without its time at the agent, each request is a probe of the agent's clock."""
    probes = np.empty(len(requests), tables.dtype_of(tables.PROBES))
    half_ns = (served["replied"] - served["read"]) // 2
    probes["sent"], probes["received"] = requests["sent"] + half_ns, requests["received"] - half_ns
    probes["received"] = np.maximum(probes["received"], probes["sent"])
    probes["reference"] = served["read"] + half_ns
    probes["round"] = (served["read"] - served["read"].min()) // _ROUND_NS
    # In some rounds every request may have lain unread, behind a batch or in a busy client.
    trips = probes["received"] - probes["sent"]
    quickest = [trips[rows].min() for _, rows in rows_by(probes["round"])]
    return probes[trips <= 2 * np.median(quickest)]
