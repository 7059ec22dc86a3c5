"""Tables of integer stamps: their columns, and the log that collects their rows in memory."""

import struct
from typing import Literal, get_args

import numpy as np

# An observer's requests. A game's nth send is its nth receipt, and its slot's nth row in SERVED.
SENDS = ("game", "think_start", "due", "sent", "episode")  # episode is -1 when unmeasured
RECEIPTS = ("game", "received")
# After `submit` or a timeout, a worker does other things while its reply may be there. These are
# such requests, by their row in RECEIPTS, with how long the worker then still waited.
RESUMED = ("row", "waited_us")
ALL_ALONG = 2**32 - 1  # as `waited_us`, for a request that was awaited from its start
# With a target, what became of each request: a game's nth send is its nth row. `failure` is an
# index into FAILURE_KINDS, and `server_ns` the time that the server says it took, or -1.
OUTCOMES = ("game", "states", "failure", "server_ns")
FailureKind = Literal["error", "status", "shape", "malformed", "timeout", "closed"]
FAILURE_KINDS: tuple[FailureKind, ...] = get_args(FailureKind)
ANSWERED = -1  # as `failure`
# When one of an observer's games had to wait for the learner.
BLOCKED = ("start", "end")
# The learner's steps: each trains on that many states, and then hands its weights over.
STEPS = ("start", "trained", "end", "states")
# What the learner was told of, in the order in which it trains on it. Observers count from 0.
ROLLOUTS = ("observer", "states")
# When a process that runs the model paused to load the learner's weights.
UPDATES = ("start", "end", "version")
# With `--think parallel`, when each game's thinking was to end, and when its request was sent.
TIMERS = ("due", "sent")
# A robot's replies: the tick that takes the first action of each, and how many it put in the queue.
CHUNKS = ("game", "first_tick", "actions")
# An agent's requests, in the order of their batches.
SERVED = ("slot", "read", "states", "replied")
BATCHES = (
    "closed",  # its requests were chosen
    "forward_start",
    "forward_end",
    "ready",  # its replies were in the host's memory
    "done",  # the last of them was sent
    "waited",  # time asleep with no batch on the device, since the last batch
    "requests",
    "states",
    "padded",  # the rows that the model ran
    "reason",  # an index into CLOSE_REASONS
    "gathered",  # its states were in the buffer
    "submitted",  # the agent had handed it to the device, and was free for other work
    "awaited",  # the agent turned back to it
    "read_beside",  # time spent reading requests while the device was busy, since the last batch
    "model",  # its number among the agent's models or copies
    "version",  # of that model's weights
    "failed",  # 1 if the model raised for this batch's one request
)
# `client_left` is a kind of `all_in`: the last client that the batch waited for has left.
CLOSE_REASONS = ("all_in", "full", "deadline", "client_left")
# In a server's recording, a `slot` of SERVED is a connection, and its requests count from 1. These
# are the number of each row of SERVED, and the stamps that clients sent, on their own clocks.
NUMBERS = ("number",)
CLIENT_STAMPS = ("connection", "number", "sent", "received", "waited_us")
OF_A_SERVER = ("served", "numbers", "batches", "client_stamps")
PROBES = ("round", "sent", "reference", "received")
# Running totals. `used` includes child processes, but not `spun`, which RPC's threads spin away.
# `idle` is that of the host's cores, or -1 in the files of release 0.1.0.
CPU = ("at", "used", "spun", "idle")
GPU = ("at", "utilisation_percent", "memory_bytes", "power_mw")
# The profiler's events. `name` is an index into the process's `profile_names`.
# `thread` numbers the threads and streams, and `device` is the GPU of a kernel or a copy.
PROFILE = ("kind", "name", "start", "end", "thread", "device")
KERNEL, COPY, API, OPERATOR, ANNOTATION = range(5)
# What `forward` timed. The first three times are means, and the last two are of the served calls.
TIMINGS = ("batch_size", "calls", "back_to_back", "served", "launching", "median", "longest")
# What a batch of each of a few sizes cost, timed alone after the load, and what it would cost in a
# CUDA graph, or 0 where that is unknown.
COSTS = ("batch_size", "forward", "graphed")
# A user's program. `name` and `detail` are indexes into the chunk's lists; detail is -1 for none.
EVENTS = ("kind", "name", "start", "end", "thread", "detail")
MARK, SPAN, IDLE_SPAN, DEVICE_SPAN, REQUEST, RECEIVED, BATCH, DEVICE_BATCH = range(8)

COLUMNS: dict[str, tuple[str, ...]] = {
    "sends": SENDS,
    "receipts": RECEIPTS,
    "resumed": RESUMED,
    "outcomes": OUTCOMES,
    "blocked": BLOCKED,
    "steps": STEPS,
    "rollouts": ROLLOUTS,
    "updates": UPDATES,
    "timers": TIMERS,
    "chunks": CHUNKS,
    "served": SERVED,
    "batches": BATCHES,
    "numbers": NUMBERS,
    "client_stamps": CLIENT_STAMPS,
    "probes": PROBES,
    "cpu": CPU,
    "gpu": GPU,
    "profile": PROFILE,
    "timings": TIMINGS,
    "costs": COSTS,
    "events": EVENTS,
}
# For each (table, column) that an earlier release did not write, the value that its files get.
# A stamp of 0 is earlier than any other.
DEFAULTS: dict[tuple[str, str], int] = {
    ("batches", "gathered"): 0,
    ("batches", "submitted"): 0,
    ("batches", "awaited"): 0,
    ("batches", "read_beside"): 0,
    ("batches", "model"): 0,
    ("batches", "version"): 0,
    ("batches", "failed"): 0,
    ("costs", "graphed"): 0,
    ("cpu", "spun"): 0,
    ("cpu", "idle"): -1,
    ("profile", "thread"): 0,
    ("profile", "device"): 0,
    ("timings", "launching"): 0,
    ("timings", "median"): 0,
    ("timings", "longest"): 0,
}

Tables = dict[str, np.ndarray]


def dtype_of(columns: tuple[str, ...]) -> np.dtype:
    return np.dtype([(name, "<i8") for name in columns])


def empty(kind: str) -> np.ndarray:
    return np.zeros(0, dtype_of(COLUMNS[kind]))


def by_game(table: np.ndarray) -> np.ndarray:
    """An observer's rows by game, and within a game in their order, so that its tables line up."""
    return table[np.argsort(table["game"], kind="stable")]


def holds_all(batches: np.ndarray, served: np.ndarray) -> bool:
    """Whether the batches hold exactly the served requests, and none is empty."""
    return bool(batches["requests"].sum() == len(served) and (batches["requests"] > 0).all())


class Log:
    """An append-only table.

    Hot paths call `write(pack(...))`, which keeps no Python objects and so triggers no garbage
    collection.
    """

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._dtype = dtype_of(columns)
        self._data = bytearray()
        self.pack = struct.Struct(f"<{len(columns)}q").pack
        self.write = self._data.extend

    def add(self, *row: int) -> None:
        self.write(self.pack(*row))

    def __len__(self) -> int:
        return len(self._data) // self._dtype.itemsize

    def take(self) -> np.ndarray:
        """Remove the rows and return them. Another thread may be adding more."""
        data = self._data[:]
        del self._data[: len(data)]
        return np.frombuffer(data, self._dtype)

    def table(self) -> np.ndarray:
        return np.frombuffer(bytes(self._data), self._dtype)
