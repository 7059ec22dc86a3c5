"""Collect the tables in one file of a `bench.Server`'s recording, a chunk at a time."""

from dataclasses import dataclass

import numpy as np

from bench.store.chunks import ServerHeader, ServerStamps
from bench.store.tables import Tables


@dataclass(frozen=True)
class ServerTables:
    """An agent's or a client process's, on its own clock.

    If an agent lost stamps, these are only its longest series of batches without a gap. Across a
    gap, nobody could tell its work from its waiting.
    """

    header: ServerHeader
    tables: Tables
    batches_before: int  # how many are missing or left out, on each side
    batches_after: int

    @property
    def events(self) -> int:
        """How many lines `--events` prints for it."""
        return sum(len(table) for kind, table in self.tables.items() if kind != "senders")


def merge_chunks(chunks: list[ServerStamps]) -> ServerTables:
    series: list[list[ServerStamps]] = []
    total = -1
    for chunk in chunks:
        if chunk.header.batches_before != total:
            series.append([])
        series[-1].append(chunk)
        total = chunk.header.batches_before + _batches([chunk])
    kept = max(series, key=_batches)
    tables = {kind: np.concatenate([each.tables[kind] for each in kept]) for kind in kept[0].tables}
    before = kept[0].header.batches_before
    return ServerTables(chunks[-1].header, tables, before, total - before - _batches(kept))


def _batches(chunks: list[ServerStamps]) -> int:
    return sum(len(chunk.tables.get("batches", ())) for chunk in chunks)
