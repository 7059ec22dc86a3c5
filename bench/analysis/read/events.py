"""What one group did, on one clock: the form that run folders and recordings are both read into.

Times are nanoseconds from the group's start, held as floats; NaN is what was not recorded.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np

from bench.analysis.intervals import Intervals
from bench.plan.settings import Role
from bench.store.chunks import Arguments
from bench.store.headers import CutShort, TargetHeader

Counter = tuple[np.ndarray, np.ndarray]  # times, and the value that holds from each until the next
Part = dict[str, np.ndarray]  # some rows of a `Columns`, by column
CPU_COUNTER = "CPU (cores)"
# For each column of the GPU's table, its counter's title and the factor to that unit.
GPU_COUNTERS = {
    "utilisation_percent": ("GPU utilisation (%)", 1),
    "memory_bytes": ("GPU memory (MiB)", 2**-20),
    "power_mw": ("GPU power (W)", 1e-3),
}


class Columns:
    """A dataclass of arrays of one length."""

    def __len__(self) -> int:
        return len(next(iter(vars(self).values())))

    def take(self, rows: np.ndarray) -> Self:
        """Select those rows. The result may share memory with this object."""
        wanted = _as_slice(rows) if rows.dtype == bool else rows
        return type(self)(**{name: column[wanted] for name, column in vars(self).items()})

    @classmethod
    def join(cls, parts: list[Part]) -> Self:
        """Concatenate the parts. They are emptied meanwhile, which halves the peak memory."""
        names = [row.name for row in fields(cls)]  # type: ignore[arg-type]
        if not parts:
            return cls(**{name: np.zeros(0, int) for name in names})
        return cls(**{name: np.concatenate([part.pop(name) for part in parts]) for name in names})


def _as_slice(mask: np.ndarray) -> np.ndarray | slice:
    """A slice if the mask's rows are adjacent, as they usually are, so nothing is copied."""
    first, count = int(mask.argmax()) if len(mask) else 0, np.count_nonzero(mask)
    return slice(first, first + count) if mask[first : first + count].all() else mask


def rows_by(groups: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Each distinct value, with its rows in their order."""
    order = np.argsort(groups, kind="stable")
    values, firsts = np.unique(groups[order], return_index=True)
    return zip(values.tolist(), np.split(order, firsts[1:]))


@dataclass(frozen=True, eq=False)
class Requests(Columns):
    observer: np.ndarray  # index into the processes
    game: np.ndarray
    episode: np.ndarray  # negative when unmeasured
    batch: np.ndarray  # index into the batches; negative when unknown
    states: np.ndarray
    think_start: np.ndarray
    due: np.ndarray
    sent: np.ndarray
    read: np.ndarray
    replied: np.ndarray
    received: np.ndarray

    def is_first_of_game(self) -> np.ndarray:
        games = self.observer.astype(np.int64) * (int(self.game.max(initial=0)) + 1) + self.game
        is_first = np.zeros(len(self), bool)
        is_first[np.unique(games, return_index=True)[1]] = True
        return is_first


@dataclass(frozen=True, eq=False)
class Batches(Columns):
    """The batches of all agents. Each agent's are adjacent, and in the order in which they ran."""

    agent: np.ndarray  # index into the processes
    first_read: np.ndarray
    last_read: np.ndarray
    closed: np.ndarray
    gathered: np.ndarray
    submitted: np.ndarray
    awaited: np.ndarray
    forward_start: np.ndarray
    forward_end: np.ndarray
    ready: np.ndarray
    done: np.ndarray
    waited: np.ndarray
    read_during_forward: np.ndarray
    requests: np.ndarray
    states: np.ndarray
    padded: np.ndarray
    reason: np.ndarray  # index into CLOSE_REASONS; negative when unknown
    model: np.ndarray  # a key of its device's `models`, if that has any
    version: np.ndarray


@dataclass(frozen=True, eq=False)
class Steps(Columns):
    """A learner's steps. The nth, from 0, trains version n and publishes version n + 1."""

    start: np.ndarray
    trained: np.ndarray
    end: np.ndarray
    states: np.ndarray


@dataclass(frozen=True, eq=False)
class Training:
    """What a run's learner did."""

    steps: Steps
    # What it was handed, in the order in which it trained on it: whose states, and how many.
    rollout_observers: np.ndarray  # index into the processes
    rollout_states: np.ndarray
    device: str | None  # None if its steps only wait


@dataclass(frozen=True, eq=False)
class Chunks(Columns):
    """The replies of robots. Each robot's are adjacent, and in their order."""

    observer: np.ndarray  # index into the processes
    game: np.ndarray
    observed: np.ndarray  # when its request was sent
    first_tick: np.ndarray  # that takes one of its actions
    actions: np.ndarray  # that it put into the queue
    ticks: np.ndarray  # until the robot's next reply, or for its last one, past the window
    # How many ticks sooner it would have come, had our own process sent and read it at once.
    ticks_lost: np.ndarray
    late: np.ndarray  # that delay


@dataclass(frozen=True, eq=False)
class RobotLog:
    count: int
    tick_ns: float
    chunks: Chunks


@dataclass(frozen=True, eq=False)
class TargetLog:
    """What became of the requests to a target. Those that failed are only here."""

    protocol: str
    header: TargetHeader
    failed: Requests
    failure_kinds: np.ndarray  # for each of those, an index into FAILURE_KINDS
    first_failure: str
    has_stopped: bool  # answering, so that an observer gave up
    server_ns: np.ndarray  # of the measured answers, where the server said what they took


@dataclass(frozen=True, eq=False)
class Profiled(Columns):
    """What torch.profiler saw in one process; `tables.PROFILE` describes the columns."""

    kind: np.ndarray
    name: np.ndarray  # of strings
    start: np.ndarray
    end: np.ndarray
    thread: np.ndarray
    device: np.ndarray

    @classmethod
    def of(
        cls, table: np.ndarray, names: Sequence[str], correct: Callable[[np.ndarray], np.ndarray]
    ) -> Self:
        name = np.array(names, object)[table["name"]]
        times = correct(table["start"]), correct(table["end"])
        return cls(table["kind"], name, *times, table["thread"], table["device"])


@dataclass(frozen=True)
class Slice:
    """A span or mark of a user's program, or a phase of a point, as a picture shows it."""

    track: str
    name: str
    start: float
    end: float | None  # None for a mark
    args: Arguments | None = None


@dataclass(frozen=True)
class DeviceInfo:
    """The device on which a process runs batches, and what goes in and out."""

    name: str
    description: str | None = None
    state: str | None = None
    reply: str | None = None
    warmed_sizes: tuple[int, ...] | None = None  # None if unknown, or if that makes no difference
    tf32: tuple[str, ...] | None = None
    parameters: int | None = None
    largest_batch: int | None = None
    costs_ns: tuple[tuple[int, int], ...] = ()  # of a few batch sizes, each timed alone
    graphed_ns: tuple[tuple[int, int], ...] = ()  # what some of those would take in a CUDA graph
    models: dict[int, str] = field(default_factory=dict)  # the names of a server's, or of copies

    @property
    def is_simulated(self) -> bool:
        return self.name == "sim"


@dataclass(frozen=True)
class Correction:
    """How a process's clock was mapped onto the reference clock."""

    is_corrected: bool = True
    offset_ns: int = 0
    drift: float = 0
    bound_ns: int = 0
    round_trip_ns: int = 0


@dataclass(frozen=True, kw_only=True)
class Process:
    name: str
    role: Role | Literal["recorded"]
    host: str
    clock_host: str = ""  # equal for processes that share cores and a clock
    cores: float = 0
    device: DeviceInfo | None = None
    clock: Correction = Correction()
    counters: dict[str, Counter] = field(default_factory=dict)
    spinning: Counter | None = None  # the cores that RPC's threads spin on
    idle_cores: Counter | None = None  # of its host
    timers: tuple[np.ndarray, np.ndarray] | None = None  # of emulated workers: due, and sent
    # The starts and ends of its games' waits for the learner, or of a worker's idle spans.
    blocked: tuple[np.ndarray, np.ndarray] | None = None
    updates: tuple[np.ndarray, np.ndarray] | None = None  # its pauses for a run's learner's weights
    slices: list[Slice] = field(default_factory=list)
    other_work: Intervals | None = None  # when a server did something else than serve
    device_work: Intervals | None = None  # when the user's spans ran on this server's device
    profiled: Profiled | None = None


@dataclass(frozen=True, kw_only=True)
class Setup:
    """How the requests were sent and served. A recording knows little or none of this."""

    transport: str | None = None
    served: bool = True  # False if each observer ran the model itself, or asked a target
    reads_during_batches: bool = False  # as RPC's threads do
    overlaps: bool = False
    pads_batches: bool = False
    max_batch: int | None = None
    max_wait_ns: float = 0
    rate: float | None = None  # what an open loop offered
    never_sent: int = 0
    emulated_workers: int = 0
    spare_ranks: int | None = None
    master_address: tuple[str, int] | None = None
    cut_short: CutShort = ()
    prorates_requests: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Events:
    # A `server` is a recording in which `bench.Server` and its clients made every request and
    # batch, so it has the stamps of a run. A `recording` has those of `bench.timeline`.
    source: Literal["run", "server", "recording"]
    setup: Setup
    processes: list[Process]
    requests: Requests
    batches: Batches
    wall_ns: int
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # about the model
    lasts_until: float = 0  # a recording's window also holds the work that follows its last batch
    training: Training | None = None
    target: TargetLog | None = None
    robots: RobotLog | None = None
    whole_steps: tuple[float, float] | None = None  # with a learner, the window

    @property
    def served(self) -> bool:
        return self.setup.served

    @property
    def has_independent_games(self) -> bool:
        """Whether one game's thinking never delays another game in the same process."""
        return bool(self.setup.emulated_workers) or self.source == "server"

    @cached_property
    def measured(self) -> np.ndarray:
        return self.requests.episode >= 0

    @cached_property
    def thought_in_full(self) -> np.ndarray:
        """False for an emulated worker's first request, since it starts partway through a think."""
        if self.setup.emulated_workers and self.setup.prorates_requests and not self.robots:
            return ~self.requests.is_first_of_game()
        return np.ones(len(self.requests), bool)

    @cached_property
    def window(self) -> tuple[float, float]:
        """From the first measured send to the last measured reply, or whole steps of a learner."""
        if self.whole_steps:
            return self.whole_steps
        if self.measured.any():
            sent, received = self.requests.sent, self.requests.received
            start, end = sent[self.measured].min(), received[self.measured].max()
        elif len(self.batches):
            start, end = self.batches.closed.min(), self.batches.done.max()
        else:
            return 0.0, 0.0
        return float(start), max(float(end), self.lasts_until)

    @cached_property
    def agents(self) -> dict[int, DeviceInfo]:
        """The processes that run batches, idle agents included, by their index."""
        return {index: each.device for index, each in enumerate(self.processes) if each.device}

    def inside(self, times: np.ndarray) -> np.ndarray:
        return (times >= self.window[0]) & (times <= self.window[1])

    def of_batch(self, column: np.ndarray) -> np.ndarray:
        """A column of the batches, for each request."""
        return np.append(column, np.nan)[self.requests.batch]

    def excerpt(self, count: int, start: float = 0) -> "Events":
        """The window's first `count` requests from `start` on, with their batches."""
        later = np.flatnonzero(self.requests.sent >= max(self.window[0], start))
        if len(later) > count:
            later = later[np.argpartition(self.requests.sent[later], count)[:count]]
        requests = self.requests.take(later[np.argsort(self.requests.sent[later], kind="stable")])
        kept = np.unique(requests.batch[requests.batch >= 0])
        if not len(self.requests):
            later = np.flatnonzero(self.batches.closed >= start)
            kept = np.sort(later[np.argsort(self.batches.closed[later], kind="stable")[:count]])
        robots = self.robots
        if robots:  # a view is kept for each point, and must be small
            is_shown = robots.chunks.observed <= requests.sent.max(initial=0)
            robots = replace(robots, chunks=robots.chunks.take(np.flatnonzero(is_shown)))
        renumbered = np.where(requests.batch >= 0, np.searchsorted(kept, requests.batch), -1)
        return replace(
            self,
            requests=replace(requests, batch=renumbered),
            batches=self.batches.take(kept),
            robots=robots,
        )
