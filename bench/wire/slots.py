"""Slots: where each request lies, from its arrival until its reply is sent."""

import mmap
from dataclasses import dataclass

import numpy as np

# Below this many requests, a plain loop is faster than NumPy's indexing. That takes a microsecond
# when it is called again and again, but twenty after a model or a sleep has emptied the caches.
FEWEST_FOR_NUMPY = 100
_MAP_NORESERVE = 0x4000


@dataclass(frozen=True)
class Slots:
    """Game g of an agent's nth observer has slot n x games + g, and one request at a time."""

    observers: int
    games: int
    state_bytes: int
    reply_bytes: int
    most_states: int  # in one request
    fewest_states: int = 1

    @property
    def count(self) -> int:
        return self.observers * self.games

    def of(self, client: int) -> slice:
        return slice(client * self.games, (client + 1) * self.games)

    @property
    def has_one_size(self) -> bool:
        return self.fewest_states == self.most_states

    @property
    def request_bytes(self) -> int:
        return self.most_states * self.state_bytes

    @property
    def answer_bytes(self) -> int:
        return self.most_states * self.reply_bytes


class SlotTable:
    """The request in each slot. A transport fills a slot, and then names it to the loop."""

    def __init__(self, slots: Slots, states: np.ndarray | None = None) -> None:
        self.slots = slots
        if states is None:
            # A server has many more slots than it may use, so only those in use take memory.
            shape = slots.count, slots.request_bytes
            memory = mmap.mmap(-1, shape[0] * shape[1], mmap.MAP_PRIVATE | _MAP_NORESERVE)
            states = np.ndarray(shape, np.uint8, memory)
        self.states = states
        # Each row is the slot's number, when its request arrived, and how many states that has.
        # A server's slots change hands, so there the first is the number of the connection.
        self.rows = np.zeros((slots.count, 3), np.int64)
        self.rows[:, 0], self.rows[:, 2] = range(slots.count), slots.most_states
        # For one slot at a time, a memoryview is several times as fast as an array.
        self.views = row_views(states)
        self.read_ns, self.sizes = self.rows[:, 1].data, self.rows[:, 2].data


def row_views(rows: np.ndarray) -> list[memoryview]:
    return [row.data for row in rows]
