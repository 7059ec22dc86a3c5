"""An agent's tables as columns of `Batches` and `Requests`, for runs and servers alike."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bench.analysis.read.events import Part
from bench.store import tables

Correct = Callable[[np.ndarray], np.ndarray]  # from one process's stamps to the common clock
_BATCH_STAMPS = ("closed", "forward_start", "forward_end", "ready", "done")
_HAND_OVER_STAMPS = ("gathered", "submitted", "awaited")


@dataclass(frozen=True)
class AgentLog:
    served: np.ndarray
    batches: np.ndarray
    correct: Correct
    agent: int  # index into the processes
    first_batch: int  # the index of its first batch among those of all agents

    def batch_columns(self) -> Part:
        table, correct = self.batches, self.correct
        part = {
            name: correct(table[name]) if name in _BATCH_STAMPS else table[name].copy()
            for name in tables.BATCHES
        }
        for name in _HAND_OVER_STAMPS:  # 0 where they were not recorded
            part[name] = np.maximum(correct(table[name]), part["closed"])
        part["read_during_forward"] = part.pop("read_beside")
        firsts = np.cumsum(table["requests"]) - table["requests"]
        part["first_read"] = correct(np.minimum.reduceat(self.served["read"], firsts))
        part["last_read"] = correct(np.maximum.reduceat(self.served["read"], firsts))
        part["agent"] = np.full(len(table), self.agent)
        return part

    def request_columns(self, rows: np.ndarray) -> Part:
        """What the agent knows of the requests in those rows of `served`."""
        return {
            "read": self.correct(self.served["read"][rows]),
            "replied": self.correct(self.served["replied"][rows]),
            "states": self.served["states"][rows].astype(np.int32),
            "batch": self._batch_of[rows],
        }

    @cached_property
    def _batch_of(self) -> np.ndarray:
        return self.first_batch + np.repeat(np.arange(len(self.batches)), self.batches["requests"])


def count_as_thinking(part: Part, rows: np.ndarray, waited_us: np.ndarray) -> None:
    """Those requests of one worker were awaited only for that long, before they were received.

    If a reply lay ready until then, that time was the worker's own work, and no latency. `part`
    has each game's requests in their order.
    """
    received = part["received"][rows]
    lay_ready = np.maximum(received - waited_us * 1e3 - part["replied"][rows], 0)
    part["received"][rows] = received - lay_ready
    has_next = rows + 1 < len(part["received"])
    part["think_start"][rows[has_next] + 1] -= lay_ready[has_next]
