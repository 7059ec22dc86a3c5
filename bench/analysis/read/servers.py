"""The requests and batches of the `bench.Server`s in a recording, on the common clock."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench.analysis.read.agent_log import AgentLog, count_as_thinking
from bench.analysis.read.events import Part
from bench.analysis.read.recordings import Recording, Recordings
from bench.analysis.read.server_tables import AgentTables, ClientTables
from bench.store.chunks import RecordedSettings
from bench.store.tables import ALL_ALONG


@dataclass(frozen=True)
class Servers:
    """What all servers in the folders did."""

    settings: dict[int, RecordedSettings] = field(default_factory=dict)  # by the agent's index
    requests: list[Part] = field(default_factory=list)
    batches: list[Part] = field(default_factory=list)
    without_client: int = 0  # served requests whose client sent no stamps
    ends_early: bool = False  # whether serving went on after the last measured request
    notes: list[str] = field(default_factory=list)


def read_servers(found: Recordings, own_batches: int, skip: int) -> Servers:
    """`own_batches` is how many the user's own code recorded. They come first."""
    settings, requests, batches, notes = {}, list[Part](), list[Part](), list[str]()
    without_client, start, end, first_batch = 0, -np.inf, np.inf, own_batches
    for index, process in enumerate(found.processes):
        own = process.server
        if not (isinstance(own, AgentTables) and len(own.tables["batches"])):
            continue
        correct = partial(process.placement.correct, origin_ns=found.origin_ns)
        log = AgentLog(own.tables["served"], own.tables["batches"], correct, index, first_batch)
        first_batch += len(log.batches)
        settings[index], columns = own.settings, _batch_columns(log)
        batches.append(columns)
        # Where one agent's stamps were lost, no rate of the whole can be measured.
        start = max(start, columns["closed"][0]) if own.batches_before else start
        end = min(end, columns["done"][-1]) if own.batches_after else end
        parts = list(_clients_of(process, log, found, skip))
        requests += parts
        unstamped = len(log.served) - sum(len(part["sent"]) for part in parts)
        without_client += unstamped
        notes += _what_is_missing(process.name, own, unstamped)
    for part in requests:
        part["episode"][(part["received"] < start) | (part["sent"] > end)] = -1
    if not (requests or own_batches):  # then `--skip` counts batches
        batches = [{name: part[name][skip:] for name in part} for part in batches]
    return Servers(settings, requests, batches, without_client, bool(end < np.inf), notes)


def _batch_columns(log: AgentLog) -> Part:
    batches = log.batch_columns()
    batches["padded"] = np.maximum(batches["padded"], batches["states"])  # 0 if not recorded
    # Whatever came before the first recorded batch was not the agent's work on it.
    batches["waited"] = np.append(np.inf, batches["waited"][1:])
    return batches


def _clients_of(agent: Recording, log: AgentLog, found: Recordings, skip: int) -> Iterator[Part]:
    for index, process in enumerate(found.processes):
        own = process.server
        if not (isinstance(own, ClientTables) and own.agent_id == agent.header.id):
            continue
        table, correct = own.tables["requests"], process.placement.correct
        sent, received = (correct(table[name], found.origin_ns) for name in ("sent", "received"))
        follows_previous = np.diff(table["key"], prepend=table["key"][:1]) == 1
        is_measured = (sent.argsort().argsort() >= skip) & (table["failed"] == 0)
        part = log.request_columns(table["row"]) | {
            "observer": np.full(len(table), index, np.int32),
            "game": table["game"].astype(np.int32),
            "episode": np.where(is_measured, 0, -1).astype(np.int32),
            "think_start": np.where(follows_previous, np.roll(received, 1), np.nan),
            "due": sent,
            "sent": sent,
            "received": received,
        }
        if process.placement == agent.placement:  # over `shm`, it may look before it is woken
            part["replied"] = np.minimum(part["replied"], received)
        resumed = np.flatnonzero(table["waited_us"] != ALL_ALONG)
        count_as_thinking(part, resumed, table["waited_us"][resumed])
        yield part


def _what_is_missing(agent: str, own: AgentTables, unstamped: int) -> Iterator[str]:
    served, batches = own.tables["served"], own.tables["batches"]
    total = own.batches_before + len(batches) + own.batches_after
    if own.batches_deleted:
        yield (
            f"To stay within record_mb, {agent} dropped its oldest {own.batches_deleted:,} of "
            f"{total:,} batches."
        )
    if total > len(batches) + own.batches_deleted:
        yield (
            f"Part of the recording of {agent} is missing. The report covers its longest "
            f"complete part: {len(batches):,} of {total:,} batches."
        )
    if failed := int(batches["failed"].sum()):
        yield (
            f"The model raised for {failed:,} of the {len(served):,} requests to {agent}. The "
            "rate, latency and stages leave them out."
        )
    if unstamped:
        yield (
            f"{unstamped:,} of the {len(served):,} requests that {agent} served have no stamps of "
            "their client, so the rate, latency and stages leave them out. The client had not "
            "taken that reply when it, or the recording, ended."
        )
