"""What run.json holds, and the headers of the archives in a run folder's raw/."""

from dataclasses import dataclass
from typing import Annotated, Literal

from msgspec import Meta, Struct

from bench.host.machine import Machine
from bench.store.codec import JsonObject
from bench.store.curve import Curve

Wire = Literal["rpc_shm", "rpc_tcp"]
# The parts of a load that ended early, since it reached the limit of recorded requests.
CutShort = tuple[Literal["warm_up", "window"], ...]
Nanoseconds = Annotated[int, Meta(gt=-(2**62), lt=2**62)]


@dataclass(frozen=True)
class ThinkTimes:
    """What `--think_from` draws from. Each list has an entry for each kind of request."""

    think_us: list[float]  # the mean of that kind
    states: list[int]
    counts: list[int]  # how many such requests there were

    def __post_init__(self) -> None:
        if not self.counts or {len(self.think_us), len(self.states)} != {len(self.counts)}:
            raise ValueError("think times need one size and one count each")
        if min(self.think_us) < 0 or min(self.states) < 1 or min(self.counts) < 1:
            raise ValueError("think times need sizes and counts of 1 or more")


class Versions(Struct, frozen=True):
    actorbench: str
    python: str
    torch: str
    cuda: str | None


class Tuning(Struct, frozen=True, kw_only=True):
    """What `tune` was asked, and how far it has come."""

    p95_ms: Annotated[float, Meta(gt=0)] | None = None
    p99_ms: Annotated[float, Meta(gt=0)] | None = None
    starved: Annotated[float, Meta(ge=0, lt=1)] | None = None
    trials: int = 0  # the most that it may make
    # Each combination of the values that were listed, as its differences from the first point.
    given: tuple[JsonObject, ...] = ()
    listed: tuple[str, ...] = ()
    free: tuple[str, ...] = ()  # the settings that are searched over values of our own
    # The indexes of the points that repeat a trial's setting afresh. The first is the start's.
    finals: tuple[int, ...] = ()
    # The indexes of the points that are measured beside those, only to be compared with the best.
    rivals: tuple[int, ...] = ()
    direct: str | None = None  # the transport that a `bench.Server` would use on these hosts
    is_finished: bool = False


class SweepDetails(Struct, frozen=True):
    wire: Wire  # what `--transport rpc` means in this run
    # For `advise`: the indexes of each table's points. Without them, all are one table.
    tables: tuple[tuple[int, ...], ...] = ()
    train_ms: Annotated[float, Meta(ge=0)] = 0.0
    tuning: Tuning | None = None


class ForwardDetails(Struct, frozen=True):
    sizes: list[int]


class MeasuringHeader(Struct, frozen=True, kw_only=True):
    """The run.json of a command that measures. `plan` reads the settings, with their parsers."""

    format: int
    command: str
    options: JsonObject
    swept: list[str]
    points: list[JsonObject]
    curves: dict[str, Curve]  # by their `sim:FILE`
    think_times: dict[str, ThinkTimes] = {}  # by their `--think_from`
    cwd: str  # what the settings' paths are relative to
    started: str
    machine: Machine
    versions: Versions


class SweepHeader(MeasuringHeader, frozen=True, kw_only=True):
    extra: SweepDetails
    # The indexes of points that the command added on its own, and gave up when they failed.
    left_out: tuple[int, ...] = ()
    # The SHA-256 of each of the user's files, as it was first seen. Release 0.1.0 kept none.
    files: dict[str, str] | None = None
    gpus: int | None = None  # the most on any of its hosts; None if that was not recorded
    cautions: tuple[str, ...] = ()  # why its measurements may not be comparable with each other
    lasting_failure: str | None = None  # what ended it early, if that would happen again


class ForwardHeader(MeasuringHeader, frozen=True, kw_only=True):
    extra: ForwardDetails


class ComparisonHeader(Struct, frozen=True, kw_only=True):
    format: int
    command: str
    tolerance: Annotated[float, Meta(ge=0, lt=1)]


# What of a target's answers was compared with the user's model. Of one that `samples`, the shapes.
Checked = Literal["answers", "samples", "shapes", "nothing"]


class TargetHeader(Struct, frozen=True, kw_only=True):
    """What the look at a target found, before the load."""

    is_binary: bool  # and otherwise its tensors travel as JSON
    checked: Checked
    state: str
    reply: str
    reply_bytes: int = 0  # of its first
    is_on_loopback: bool = False
    notes: tuple[str, ...] = ()


class ProcessHeader(Machine, frozen=True, kw_only=True, omit_defaults=True):
    clock_host: str
    notes: tuple[str, ...] = ()
    never_sent: int = 0  # an open loop's requests that were still due at its end
    first_failure: str = ""  # of its requests to a target
    gave_up: bool = False  # since its target had stopped answering
    # The rest is for a process that runs the model.
    device: str = ""
    device_description: str = ""
    state: str = ""
    reply: str = ""
    parameters: int | None = None
    warnings: tuple[str, ...] = ()  # why the model's replies may be wrong
    largest_batch: int | None = None  # 1 if a larger batch would fail or change its replies
    profile_names: tuple[str, ...] = ()
    warmed_sizes: tuple[int, ...] | None = None  # the batch sizes that ran before the load
    tf32: tuple[str, ...] | None = None  # on a GPU, what could run as tf32


class GroupHeader(Struct, frozen=True, kw_only=True):
    """One measurement of one point."""

    wall_ns: Nanoseconds  # the time of day at the start of the first phase
    phases: Annotated[list[tuple[str, Nanoseconds]], Meta(min_length=1)]  # and when each began
    transport: str
    processes: dict[str, ProcessHeader]
    spare_ranks: int
    store: tuple[str, int]  # the address of the group's rendezvous
    cut_short: CutShort = ()
    target: TargetHeader | None = None
    # Whether rates count a request across the window's edge in part, and think times leave out an
    # emulated worker's first. Older runs keep their figures.
    prorates_requests: bool = False


class TimingsHeader(Struct, frozen=True, kw_only=True):
    """What `forward` timed, and the batch size at which it had to stop, if any."""

    device: str
    device_description: str
    state: str
    reply: str | None = None
    parameters: int | None = None
    out_of_memory: int | None = None
    too_slow: int | None = None
    warnings: tuple[str, ...] = ()  # why the model's replies may be wrong
