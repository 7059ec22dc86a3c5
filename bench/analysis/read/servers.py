"""Join the requests that a `bench.Server`'s clients recorded to their rows at its agent."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench.analysis.read.agent_log import AgentLog
from bench.analysis.read.events import Part
from bench.analysis.read.recordings import Recording, Recordings, ServerTables
from bench.store.chunks import ServerSettings

_NUMBER_BITS = 40  # of a request's key; the rest hold its connection
_LONGEST_TAIL_NS = 1e9  # a killed client loses half as much


@dataclass(frozen=True)
class Servers:
    """What all servers in the folders did."""

    settings: dict[int, ServerSettings] = field(default_factory=dict)  # by the agent's index
    requests: list[Part] = field(default_factory=list)
    batches: list[Part] = field(default_factory=list)
    without_client: int = 0  # served requests that no client recorded
    without_agent: int = 0  # measured requests that no agent recorded
    ends_early: bool = False  # whether serving went on after the last measured request
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class _Joined:
    """One server, after its clients' requests were joined to its agent's."""

    batches: Part
    unrecorded: np.ndarray  # when it answered the requests that no client recorded
    start: float  # before this, and after `end`, stamps were lost
    end: float
    is_outlived: bool  # whether clients recorded requests after the agent's last


def read_servers(found: Recordings, own_batches: int, skip: int) -> Servers:
    """`own_batches` is how many the user's own code recorded. They come first."""
    clients: dict[str, dict[int, Part]] = defaultdict(dict)  # by server, then by process
    agents: dict[int, ServerTables] = {}
    for index, process in enumerate(found.processes):
        if (own := process.server) and len(own.tables.get("requests", ())):
            clients[own.header.id][index] = _client_columns(
                found, index, own.tables["requests"], skip
            )
        elif own and len(own.tables.get("batches", ())):
            agents[index] = own
    joined: dict[int, _Joined] = {}
    first_batch = own_batches
    for index, own in agents.items():
        correct = partial(found.processes[index].placement.correct, origin_ns=found.origin_ns)
        log = AgentLog(own.tables["served"], own.tables["batches"], correct, index, first_batch)
        joined[index] = _join(found.processes, log, own, clients[own.header.id])
        first_batch += len(log.batches)

    start = max((each.start for each in joined.values()), default=-np.inf)
    end = min((each.end for each in joined.values()), default=np.inf)
    requests = [part for parts in clients.values() for part in parts.values()]
    for part in requests:
        part["episode"][(part["received"] < start) | (part["sent"] > end)] = -1
    without_agent = sum(int(((p["episode"] >= 0) & (p["batch"] < 0)).sum()) for p in requests)
    without_client = {
        index: int(((each.unrecorded >= start) & (each.unrecorded <= end)).sum())
        for index, each in joined.items()
    }
    batches = [each.batches for each in joined.values()]
    if not (requests or own_batches):  # then `--skip` counts batches
        batches = [{name: part[name][skip:] for name in part} for part in batches]
    return Servers(
        settings={i: own.header.settings for i, own in agents.items() if own.header.settings},
        requests=requests,
        batches=batches,
        without_client=sum(without_client.values()),
        without_agent=without_agent,
        ends_early=end < np.inf or any(each.is_outlived for each in joined.values()),
        notes=list(_what_is_missing(found.processes, agents, without_client, without_agent)),
    )


def _join(
    processes: list[Recording], log: AgentLog, own: ServerTables, clients: dict[int, Part]
) -> _Joined:
    """Fills in the agent's columns of the clients' requests."""
    batches = log.batch_columns()
    batches["padded"] = np.maximum(batches["padded"], batches["states"])  # 0 if not recorded
    # Whatever came before the first recorded batch was not the agent's work on it.
    batches["waited"] = np.append(np.inf, batches["waited"][1:])
    first, last = batches["closed"][0], batches["done"][-1]
    keys = _keys(own.tables["senders"])
    by_key = np.argsort(keys)
    is_recorded, is_outlived = np.zeros(len(keys), bool), False
    end = last if own.batches_after else np.inf
    for index, part in clients.items():
        rows = by_key[np.searchsorted(keys, part["key"], sorter=by_key).clip(max=len(keys) - 1)]
        served = log.request_columns(rows)
        error = _clock_error(processes[index], processes[log.agent])
        # A client that failed to count a request gives the later ones too low a number.
        is_joined = (keys[rows] == part["key"]) & (served["replied"] >= part["sent"] - error)
        for name, column in served.items():
            part[name][is_joined] = column[is_joined]
        is_recorded[rows[is_joined]] = True
        # Only the time that the agent's stamps cover can be measured.
        is_late = ~is_joined & (part["received"] > last)
        part["episode"][is_late | (~is_joined & (part["sent"] < first))] = -1
        is_outlived |= bool(is_late.any())
        # Workers are often killed as the program ends. Their lost tails would lower the rate.
        newest = part["sent"].argmax()
        is_at_the_end = part["sent"][newest] > max(last - _LONGEST_TAIL_NS, (first + last) / 2)
        if is_at_the_end and processes[index].ending != "stopped":
            end = min(end, part["received"][newest])
    unrecorded = log.correct(log.served["replied"][~is_recorded])
    return _Joined(batches, unrecorded, first if own.batches_before else -np.inf, end, is_outlived)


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


def _clock_error(client: Recording, agent: Recording) -> float:
    """By how much their corrected clocks may disagree."""
    if client.placement == agent.placement:
        return 0
    return client.bound_ns + agent.bound_ns if client.fit and agent.fit else np.inf


def _what_is_missing(
    processes: list[Recording],
    agents: dict[int, ServerTables],
    without_client: dict[int, int],
    without_agent: int,
) -> Iterator[str]:
    for index, own in agents.items():
        agent, kept = processes[index].name, len(own.tables["batches"])
        if left_out := own.batches_before + own.batches_after:
            yield (
                f"Part of the recording of {agent} is missing. The report covers its longest "
                f"complete part: {kept:,} of {kept + left_out:,} batches."
            )
        if without_client[index]:
            yield (
                f"{without_client[index]:,} of the {len(own.tables['served']):,} requests that "
                f"{agent} served are in no client's recording, so the rate, latency and stages "
                "leave them out. Their clients were killed or interrupted, are still running, or "
                "record on another host."
            )
    if without_agent:
        yield (
            f"{without_agent:,} request(s) of a server's clients are in no agent's recording, and "
            "have no stages. Is the agent's file among these folders?"
        )
