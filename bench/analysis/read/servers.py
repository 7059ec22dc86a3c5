"""Join the requests that a `bench.Server`'s clients recorded to their rows at its agent."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench.analysis.read.agent_log import AgentLog
from bench.analysis.read.events import Part
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.read.server_tables import ServerTables
from bench.store.chunks import ServerSettings

_NUMBER_BITS = 40  # of a request's key; the rest hold its connection


@dataclass
class Servers:
    """What all servers in the folders did."""

    settings: dict[int, ServerSettings] = field(default_factory=dict)  # by the agent's index
    requests: list[Part] = field(default_factory=list)
    batches: list[Part] = field(default_factory=list)
    without_client: int = 0  # served requests that no client recorded
    without_agent: int = 0  # measured requests that no agent recorded
    # The time in which no agent lost stamps.
    start: float = -np.inf
    end: float = np.inf
    are_outlived: bool = False  # whether clients recorded requests after their agent's last
    notes: list[str] = field(default_factory=list)


def read_servers(found: Recordings, own_batches: int, skip: int) -> Servers:
    """`own_batches` is how many the user's own code recorded. They come first."""
    servers, first_batch = Servers(), own_batches
    clients: dict[str, list[Part]] = {}
    agents: list[tuple[int, ServerTables]] = []
    for index, process in enumerate(found.processes):
        if process.server and process.server.header.settings:
            agents.append((index, process.server))
        elif process.server:
            part = _client_columns(found, index, process.server.tables["requests"], skip)
            clients.setdefault(process.server.header.id, []).append(part)
    for index, own in agents:
        correct = partial(found.processes[index].placement.correct, origin_ns=found.origin_ns)
        log = AgentLog(own.tables["served"], own.tables["batches"], correct, index, first_batch)
        if len(log.batches):
            _add_server(servers, found.processes, log, own, clients.pop(own.header.id, []))
            first_batch += len(log.batches)
    servers.requests += [part for parts in clients.values() for part in parts]
    for part in servers.requests:
        del part["key"]
        part["episode"][(part["received"] < servers.start) | (part["sent"] > servers.end)] = -1
        servers.without_agent += int(((part["episode"] >= 0) & (part["batch"] < 0)).sum())
    if not (servers.requests or own_batches):  # then `--skip` counts batches
        servers.batches = [{name: part[name][skip:] for name in part} for part in servers.batches]
    if servers.without_agent:
        servers.notes.append(
            f"{servers.without_agent:,} request(s) of a server's clients are in no agent's "
            "recording, and have no stages. Is the agent's file among these folders?"
        )
    return servers


def _add_server(
    servers: Servers,
    processes: list[Recording],
    log: AgentLog,
    own: ServerTables,
    clients: list[Part],
) -> None:
    assert own.header.settings
    agent, batches = processes[log.agent], log.batch_columns()
    batches["padded"] = np.maximum(batches["padded"], batches["states"])  # 0 if not recorded
    # Whatever came before the first recorded batch was not the agent's work on it.
    batches["waited"] = np.append(np.inf, batches["waited"][1:])
    keys = _keys(own.tables["senders"])
    by_key = np.argsort(keys)
    keys, joined = keys[by_key], 0
    for part in clients:
        places = np.searchsorted(keys, part["key"]).clip(max=len(keys) - 1)
        served = log.request_columns(by_key[places])
        # A client that failed to count a request gives the later ones too low a number.
        is_possible = served["replied"] >= part["sent"] - _clock_error(processes, part, agent)
        is_joined = (keys[places] == part["key"]) & is_possible
        for name, column in served.items():
            part[name][is_joined] = column[is_joined]
        joined += int(is_joined.sum())
        # Only the time that the agent's stamps cover can be measured.
        is_late = ~is_joined & (part["received"] > batches["done"][-1])
        is_early = ~is_joined & (part["sent"] < batches["closed"][0])
        part["episode"][is_early | is_late] = -1
        servers.are_outlived |= bool(is_late.any())
    if own.batches_before:
        servers.start = max(servers.start, batches["closed"][0])
    if own.batches_after:
        servers.end = min(servers.end, batches["done"][-1])
    servers.settings[log.agent] = own.header.settings
    servers.batches.append(batches)
    servers.requests += clients
    servers.without_client += len(keys) - joined
    servers.notes += _what_is_missing(agent.name, own, len(keys) - joined)


def _client_columns(found: Recordings, index: int, table: np.ndarray, skip: int) -> Part:
    """One process's requests by connection, with the agent's columns still unknown."""
    correct = partial(found.processes[index].placement.correct, origin_ns=found.origin_ns)
    order = np.argsort(_keys(table))
    table, count = table[order], len(table)
    key, sent, received = _keys(table), correct(table["sent"]), correct(table["received"])
    follows_previous = np.diff(key, prepend=key[:1]) == 1
    return {
        "key": key,
        "observer": np.full(count, index, np.int32),
        "game": np.unique(table["slot"], return_inverse=True)[1].astype(np.int32),
        "episode": np.where(order >= skip, 0, -1).astype(np.int32),
        "states": table["states"].astype(np.int32),
        "think_start": np.where(follows_previous, np.roll(received, 1), np.nan),
        "due": sent,
        "sent": sent,
        "received": received,
        "batch": np.full(count, -1),
        "read": np.full(count, np.nan),
        "replied": np.full(count, np.nan),
    }


def _keys(table: np.ndarray) -> np.ndarray:
    return np.asarray((table["connection"] << _NUMBER_BITS) + table["number"])


def _clock_error(processes: list[Recording], requests: Part, agent: Recording) -> float:
    """By how much the clock of those requests' process and the agent's may disagree."""
    if not len(requests["observer"]):
        return 0
    client = processes[requests["observer"][0]]
    if client.placement == agent.placement:
        return 0
    return client.bound_ns + agent.bound_ns if client.fit and agent.fit else np.inf


def _what_is_missing(agent: str, own: ServerTables, without_client: int) -> list[str]:
    notes = []
    if left_out := own.batches_before + own.batches_after:
        kept = len(own.tables["batches"])
        notes.append(
            f"Part of the recording of {agent} is missing. The report covers its longest complete "
            f"part: {kept:,} of {kept + left_out:,} batches."
        )
    if without_client:
        notes.append(
            f"{without_client:,} of the {len(own.tables['served']):,} requests that {agent} served "
            "are in no client's recording, so the rate, latency and stages leave them out. Their "
            "clients were killed or interrupted, are still running, or record on another host."
        )
    return notes
