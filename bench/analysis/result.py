"""The numbers of one point. Each field's name, or its alias, is its key in report.json.

docs/numbers.md says what they mean. A field that a later release adds needs a default, so that
`compare` can still read the reports of earlier ones.
"""

from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta, Struct, field, structs

from bench.analysis.profile_result import Profile
from bench.host.network import LOOPBACK, is_loopback
from bench.plan.settings import Point
from bench.store.headers import Checked, CutShort

Positive = Annotated[float, Meta(gt=0, lt=1e100)]
Changes = dict[str, bool | int | float | str]  # new values of settings
OBSERVER_LATENCY = "observer latency (seconds)"
_EMULATED_ROBOTS = (
    "The robots are emulated: each is a timer and a queue. That leaves out the time that a real "
    "one needs to take and prepare an observation, and any network between it and this load."
)


class Percentiles(Struct, frozen=True):
    p50: float
    p75: float
    p90: float
    p95: float
    p99: float


class Latencies(Percentiles, frozen=True):
    max: float | None = None


class Times(Struct, frozen=True):
    mean: float
    p50: float
    p95: float


class Stages(Struct, frozen=True):
    """The parts of a request's latency. None is a stage that does not exist, or has no stamps."""

    backlog: Times | None
    to_agent: Times | None
    queue: Times | None
    prepare: Times | None
    forward: Times | None
    reply: Times | None
    to_observer: Times | None
    unread: Times | None

    def known(self) -> dict[str, Times]:
        return {name: times for name, times in structs.asdict(self).items() if times}

    def means(self) -> dict[str, float]:
        return {name: times.mean for name, times in self.known().items()}


class AgentTime(Struct, frozen=True):
    """Shares of the window, which add up to 1. A recording may lack `host` and `filling`."""

    forward: float
    host: float | None
    filling: float | None
    no_requests: float | None


class IdleSplit(Struct, frozen=True):
    """A share of the agent's time, split by what its observers were doing meanwhile."""

    thinking: float
    request_in_transit: float
    reply_in_transit: float
    not_due: float
    blocked: float = 0.0


class ObserverTime(Struct, frozen=True):
    """Shares of the observers' time, which add up to 1."""

    thinking: float
    awaiting_reply: float
    blocked: float  # waiting for the learner, or in a worker's idle spans


class Lag(Struct, frozen=True):
    """How many versions lie between playing a state and training on it."""

    mean: float
    p95: int
    max: int


class LearnerMetrics(Struct, frozen=True, kw_only=True):
    trained_per_s: float  # states
    busy_share: float
    lag: Lag
    update_pause_s: float | None  # the mean, of an agent or a `local` observer
    p95_training_s: float | None  # of the observers' latency, while a step runs
    p95_otherwise_s: float | None
    steps: int  # in the window
    step_s: float  # the mean
    most_per_s: float  # the states that it could train on if it never waited
    device: str | None  # None if its steps only wait

    @property
    def update_share(self) -> float:
        """The share of its time for which a model pauses, if it loads every version."""
        return (self.update_pause_s or 0) * self.busy_share / max(self.step_s, 1e-9)


STAGES, SHARES, IDLE_CAUSES = (kind.__struct_fields__ for kind in (Stages, AgentTime, IdleSplit))


class CloseReasons(Struct, frozen=True):
    all_in: int
    full: int
    deadline: int


class OpenLoop(Struct, frozen=True, kw_only=True):
    offered_per_s: float
    achieved_per_s: float
    never_sent: int
    quarters_p50_s: list[float]


class Emulation(Struct, frozen=True, kw_only=True):
    """How well the workers that `--think parallel` emulates kept time."""

    workers: int
    late_s: Times | None  # the delay between the planned end of thinking and the send
    unread_s: float  # the mean time until a reply is read, less that of the fastest replies


class ControlMetrics(Struct, frozen=True, kw_only=True):
    """How well robots were kept moving. The first two shares are of their ticks."""

    robots: int
    starved_share: float
    worst_starved_share: float  # of any one robot
    action_age_s: Times | None  # from an observation to the tick that uses its action
    late_s: Times | None  # how long our own processes held a request and its reply up
    starved_by_us: float  # the share of the starved ticks that this explains
    fastest_reply_s: float  # also of the warm-up, before any backlog
    backlog_growth_s: float  # of the latency through the window; 0 if it was steady

    @property
    def ages_s(self) -> tuple[float | None, float | None]:
        """At p50 and p95."""
        age = self.action_age_s
        return (age.p50, age.p95) if age else (None, None)


class GpuUse(Struct, frozen=True):
    utilisation_percent: float | None
    memory_mib: float | None
    power_w: float | None


class CpuUse(Struct, frozen=True, kw_only=True):
    """In cores. All but `processes` describes the fullest host."""

    host: str
    cores: int | float
    used: float
    processes: dict[str, float | None]
    others: float | None = None  # what programs outside the run took

    @property
    def share(self) -> float:
        return (self.used + (self.others or 0)) / self.cores


class AgentMetrics(Struct, frozen=True, kw_only=True):
    name: str
    device: str
    device_name: str | None
    states_per_s: float
    mean_batch: float | None
    agent_time: AgentTime
    no_requests_while: IdleSplit | None
    filling_while: IdleSplit | None
    gpu: GpuUse | None
    host_beside_forward: float | None = None


class Resolved(Struct, frozen=True, kw_only=True):
    """What the settings turned out to mean."""

    transport: str | None
    device: str | None
    device_name: str | None
    simulated: bool
    state: str | None
    reply: str | None
    hosts: list[str]
    max_batch: int | None
    spare_ranks: int | None
    master_addr: str | None
    master_port: int | None
    tf32: list[str] | None = None  # on a GPU, what could run as tf32
    parameters: int | None = None  # of the model
    largest_batch: int | None = None  # 1 if a larger batch would fail or change its replies

    @property
    def on_cuda(self) -> bool:
        return "cuda" in (self.device or "")

    @property
    def is_one_host(self) -> bool:
        """Containers may share a name, but only a group on one host meets on loopback."""
        meets_locally = is_loopback(self.master_addr or LOOPBACK) or "shm" in (self.transport or "")
        return len(self.hosts) == 1 and meets_locally


class FirstCalls(Struct, frozen=True):
    """The batches in the window whose size had never run before, and their time in the model."""

    count: int
    time_s: float
    warmed_up_to: int = 0  # no smaller size was left cold


class Stalls(Struct, frozen=True, kw_only=True):
    """The times that one stage of one process took far longer than it usually does."""

    process: str
    stage: str
    count: int
    mean_s: float
    longest_s: float
    share: float  # of the window


class Clocks(Struct, frozen=True, kw_only=True):
    """The dicts are by process, with None for a clock that could not be corrected."""

    worst_bound_s: float
    offsets_s: dict[str, float | None]
    bounds_s: dict[str, float | None]
    drifts_ppm: dict[str, float | None]
    out_of_order: int
    out_of_order_beyond_bound: int


class TargetMetrics(Struct, frozen=True, kw_only=True):
    """What is known of someone else's server, from outside."""

    protocol: str  # openpi or oip
    encoding: str  # msgpack, binary or json
    checked: Checked
    failures: dict[str, int]  # the measured requests that failed, by kind
    failed_share: float  # in the worst repeat
    failed_time_share: float  # likewise, of all requests' time in flight
    first_error: str | None  # which may be of the warm-up
    has_stopped: bool  # answering, in any repeat
    is_on_loopback: bool
    mean_latency_s: float


class Metrics(Struct, frozen=True, kw_only=True):
    """What the stamps of one group, or of a recording, add up to."""

    agent_latency: Latencies | None = field(name="agent latency (seconds)")
    agent_throughput: Percentiles | None = field(name="agent throughput")
    observer_latency: Latencies | None = field(name=OBSERVER_LATENCY)
    observer_throughput: Percentiles | None = field(name="observer throughput")
    requests: int
    window_s: float
    requests_per_s: float | None
    states_per_s: float | None
    quarters_per_s: list[float | None]
    batches: int | None
    mean_batch: float | None
    close_reasons: CloseReasons | None
    padding_share: float | None
    think_s: Times | None
    open_loop: OpenLoop | None
    stages_s: Stages
    agent_time: AgentTime | None
    no_requests_while: IdleSplit | None
    filling_while: IdleSplit | None
    per_agent: list[AgentMetrics] | None
    cpu: CpuUse | None
    resolved: Resolved
    clock: Clocks
    host_beside_forward: float | None = None
    first_calls: FirstCalls | None = None
    stalls: tuple[Stalls, ...] = ()  # the costliest first
    emulation: Emulation | None = None
    cut_short: CutShort = ()  # in any repeat
    observer_time: ObserverTime | None = None
    learner: LearnerMetrics | None = None
    control: ControlMetrics | None = None
    errors: int = 0  # the measured requests that a target failed, in all repeats
    invalid: bool = False  # since too many did
    server_s: Times | None = None  # what a target says that its answers took
    target: TargetMetrics | None = field(name="target_details", default=None)

    @property
    def mean_latency_s(self) -> float:
        return self.target.mean_latency_s if self.target else sum(self.stages_s.means().values())


class Spread(Struct, frozen=True):
    values: Annotated[list[Positive], Meta(min_length=1)]  # one for each repeat
    median: float
    interval: tuple[float, float] | None


class PerRepeat(Struct, frozen=True, kw_only=True):
    requests_per_s: Spread
    states_per_s: Spread
    observer_p95_s: Spread
    stage_means_s: dict[str, Annotated[list[float], Meta(min_length=1)]]
    observer_p99_s: Spread | None = None
    trained_per_s: Spread | None = None
    moving_share: Spread | None = None  # of the robots' ticks, those with an action

    @property
    def rate(self) -> Spread:
        """What points are ranked by: the states a second that are trained on, or else played."""
        return self.trained_per_s or self.states_per_s


class Window(Struct, frozen=True):
    """The measured part of a recording, in seconds since its first process began to record."""

    start_s: float
    end_s: float
    starts_with: str
    ends_with: str


class Unpaired(Struct, frozen=True, kw_only=True):
    """Recorded events whose partner, of the same key and at a possible time, is missing."""

    requests: int
    receipts: int
    batch_keys: int


class SpanShare(Struct, frozen=True):
    """All spans of one name in one process of a user's program."""

    process: str
    name: str
    share: float  # of the window


class IdleSpan(SpanShare, frozen=True):
    """Spans during which the device idles."""

    count: int


class BlockingSpan(SpanShare, frozen=True):
    """The main span of a process that workers wait for.

    `share` is that of their blocked time in which the process is in any span.
    """

    busy_share: float  # of the process's own time


class Finding(Struct, frozen=True):
    code: str
    text: str
    changes: Changes = {}


class Result(Metrics, frozen=True, kw_only=True):
    """The metrics, with their findings and notes."""

    point: int  # counted from 1
    notes: list[str]
    profile: Profile | None
    findings: list[Finding]
    warnings: tuple[str, ...] = ()  # why its figures may not describe what the user means

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of those settings. A recording has none, and a target none of our agent's."""
        return {}


class PointResult(Result, frozen=True, kw_only=True):
    """One point of a run, over all its repeats."""

    # A run always has measured requests, so these are never None.
    observer_latency: Latencies = field(name=OBSERVER_LATENCY)
    requests_per_s: float
    states_per_s: float
    think_s: Times

    settings: Point  # report.json gives these at its top, or beside the other keys if they differ
    has_wrong_curve: bool = False  # whether its simulated device replays another model
    per_repeat: PerRepeat

    def values_of(self, names: Iterable[str]) -> dict[str, Any]:
        point = self.settings
        return {name: getattr(point, name) if point.uses(name) else None for name in names}

    @property
    def rate(self) -> float:
        """What points are ranked by: the states a second that are trained on, or else played."""
        return self.learner.trained_per_s if self.learner else self.states_per_s

    @property
    def rate_unit(self) -> str:
        return "trained states/s" if self.learner else "states/s"

    @property
    def repeats(self) -> int:
        return len(self.per_repeat.states_per_s.values)

    def finding(self, *codes: str) -> Finding | None:
        """The first finding that has one of these codes."""
        return next((each for each in self.findings if each.code in codes), None)


class RecordingResult(Result, frozen=True, kw_only=True):
    """The result of recordings, of a profiler's trace, or of both."""

    idle_spans: list[IdleSpan]
    device_spans: list[SpanShare]  # which run on the device, and count as `forward`
    window: Window | None
    unpaired: Unpaired
    blocked_by: BlockingSpan | None = None
    weights_age_s: Times | None = None  # at a reply, since its version was published


def simulated_devices(results: Iterable[Metrics]) -> list[str]:
    agents = [agent for result in results for agent in result.per_agent or []]
    return list(dict.fromkeys(str(a.device_name) for a in agents if a.device == "sim"))


def emulation_of(results: Iterable[Metrics]) -> list[str]:
    """What every output says if any of these had emulated workers."""
    results = list(results)
    robots = [_EMULATED_ROBOTS] if any(result.control for result in results) else []
    counts = sorted({result.emulation.workers for result in results if result.emulation})
    if not counts:
        return robots
    workers = f"{counts[0]:,} to {counts[-1]:,}" if len(counts) > 1 else f"{counts[0]:,}"
    return [
        f"The {workers} workers are emulated: a few processes send their requests, and thinking is "
        "a timer. That leaves out the cores and memory that real workers need, the agent's cost of "
        "waking each one, and pauses that they make together.",
        *robots,
    ]


def warnings_of(results: Iterable[Result]) -> list[str]:
    return list(dict.fromkeys(warning for result in results for warning in result.warnings))
