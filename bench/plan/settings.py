"""The one table of settings, from which flags, YAML keys, help, checks and sweeps all come.

A row's class is its part: model, server, load, learner or run length. Its group is its heading in
`--help`. Code that needs a group of settings asks `names_of`, and keeps no list.
"""

import difflib
import enum
import re
from collections.abc import Callable, Iterable
from dataclasses import Field, dataclass, field, fields
from typing import Any, Literal, TypeVar

from bench.errors import BadInput
from bench.plan import limits, target
from bench.plan import values as v

PROCESSES, BATCHING, MODEL, DEVICE = "processes", "batching", "model", "device"
LOAD, LENGTH, RUN = "what observers do", "how long", "the run (never swept)"
ROBOTS, LEARNER = "robots", "the learner"
_GROUPS = (PROCESSES, BATCHING, MODEL, DEVICE, LOAD, ROBOTS, LEARNER, LENGTH, RUN)
TRANSPORTS = ("rpc", "rpc_shm", "rpc_tcp", "tcp", "shm", "local")
WEB = "web"  # the transport of a point with a target
DTYPES = ("float32", "float64", "float16", "uint8", "int8", "int16", "int32", "int64", "bool")
DAY_S = 86_400
USUAL_WAIT_MS = 10.0
Role = Literal["coordinator", "agent", "observer", "learner"]
ModelArgs = dict[str, Any]  # the keyword arguments of a user's own function
Part = TypeVar("Part", "ModelSettings", "ServerSettings")


class Tag(enum.Flag):
    """What is true of a setting beyond its part. Most new settings need no tag."""

    NONE = 0
    CAPACITY = enum.auto()  # decides how many states can be in flight to an agent
    THINKING = enum.auto()  # decides a worker's think times or request sizes
    NEEDS_AGENT = enum.auto()  # has no effect with `--transport local`
    NEEDS_TORCH = enum.auto()  # must keep its default if the model is no torch module
    ENGINE = enum.auto()  # an option that `bench.Server` and `forward` use too
    FORECAST = enum.auto()  # `tune` can predict its effect without measuring it
    ADVISED = enum.auto()  # `advise` chooses its values
    TUNED = enum.auto()  # `tune` searches it, unless the user sets it
    PER_MODEL = enum.auto()  # of the server or the load, yet `server.add` may set it
    RESUME = enum.auto()  # `--resume` may change it
    PATH = enum.auto()  # names a file or folder
    CODE = enum.auto()  # may name the user's code or model file
    SECRET = enum.auto()  # a value that is refused may hold a password, and is not shown


def _is(
    default: Any,
    parse: Callable[[str], Any],
    group: str,
    text: str,
    shown: str = "",
    tags: Tag = Tag.NONE,
    is_last: bool = False,
) -> Any:
    """A row of the table.

    `shown` describes a default that depends on other settings. `is_last` lists the row after those
    that other parts have in the same group.
    """
    shown = shown or ("none" if default is None else v.to_text(default))
    row = {"parse": parse, "group": group, "help": text, "shown": shown, "tags": tags}
    return field(default=default, metadata={"row": row, "order": (_GROUPS.index(group), is_last)})


# fmt: off
@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What the model computes, wherever it runs."""

    model: str = _is(
        "mlp", v.model, MODEL,
        "mlp, tower, noop, FILE.py:NAME, MODULE:NAME, or a .zip, .pt2, .pt or .onnx file",
        tags=Tag.CODE)
    model_method: str | None = _is(
        None, v.method, MODEL, "call this method of your model, such as get_action_and_value")
    example: str | None = _is(
        None, v.reference, MODEL,
        "a function that returns one state, for a target or a model that does not describe it",
        tags=Tag.CODE)
    eval_mode: bool = _is(
        True, v.boolean, MODEL, "False leaves a torch module in the mode that it came in")
    check: bool = _is(
        True, v.boolean, MODEL, "test at start-up that a reply depends only on its own state")
    state_size: str = _is(
        "10-20-10", v.shape, MODEL, "shape of one state")
    state_dtype: str = _is(
        "float32", v.choice(*DTYPES), MODEL, "NumPy dtype of a state")
    nlayers: int = _is(
        5, v.whole(0, 10_000), MODEL, "layers after the first (mlp), or residual blocks (tower)")
    out_features: int = _is(
        10, v.whole(1, 1 << 20), MODEL, "number of actions")
    width: int = _is(
        10, v.whole(1, 1 << 20), MODEL, "hidden units (mlp) or channels (tower)", "out_features")
    precision: str = _is(
        "fp32", v.choice("fp32", "tf32", "fp16", "bf16"), DEVICE, "fp32, tf32, fp16 or bf16",
        tags=Tag.NEEDS_TORCH)
    compile: str = _is(
        "none", v.choice("none", "inductor", "aot"), DEVICE,
        "none, inductor (torch.compile) or aot (torch.export with AOTInductor)",
        tags=Tag.NEEDS_TORCH)
    env: str | None = _is(
        None, v.plain, LOAD,
        "a gymnasium environment to step: an ID like CartPole-v1, MODULE:ID or FILE.py:NAME",
        tags=Tag.THINKING | Tag.CODE)
    seed: int = _is(
        0, v.whole(0, 2**32 - 1), LENGTH, "seeds weights, states, sampling and arrivals")

    @property
    def has_own_model(self) -> bool:
        """Whether the model is the user's, from code or from a file."""
        return self.model not in v.BUILT_IN_MODELS

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(int(size) for size in self.state_size.split("-"))


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """Where the model runs, and how requests reach it and are batched."""

    agents: int = _is(
        1, v.whole(1, 64), PROCESSES, "agent processes, each with its own device",
        tags=Tag.CAPACITY | Tag.NEEDS_AGENT)
    transport: str = _is(
        "rpc", v.choice(*TRANSPORTS, unlisted=WEB), PROCESSES,
        "how requests travel: rpc, rpc_shm, rpc_tcp, tcp, shm, or local for no server",
        tags=Tag.ADVISED)
    batch: bool = _is(
        True, v.boolean, BATCHING, "False runs one request a batch",
        tags=Tag.NEEDS_AGENT | Tag.FORECAST)
    max_batch: int | None = _is(
        None, v.whole(1, 1 << 24), BATCHING, "most states in a batch",
        "all in flight, or half with overlap",
        tags=Tag.NEEDS_AGENT | Tag.FORECAST | Tag.TUNED | Tag.PER_MODEL)
    max_wait_ms: float | Literal["auto"] = _is(
        USUAL_WAIT_MS, v.number_or_auto(0, DAY_S), BATCHING,
        "longest wait for a batch to fill; 0 takes what is there; auto waits only where that pays",
        tags=Tag.NEEDS_AGENT | Tag.FORECAST | Tag.ADVISED | Tag.TUNED)
    overlap: bool = _is(
        False, v.boolean, BATCHING, "gather the next batch and answer the last while one runs",
        tags=Tag.FORECAST | Tag.ADVISED | Tag.TUNED)
    pad_batches: bool | None = _is(
        None, v.boolean, BATCHING, "pad batches to a few sizes, for a model that compiles for each",
        "True for a JAX model", tags=Tag.PER_MODEL)
    device: str = _is(
        "auto", v.device, DEVICE,
        "auto, cpu, cuda, cuda:N or sim:FILE, or one for each agent joined by +")
    cuda_graphs: bool = _is(
        False, v.boolean, DEVICE, "replay a CUDA graph for each padded batch size",
        tags=Tag.NEEDS_TORCH | Tag.ADVISED | Tag.TUNED | Tag.PER_MODEL, is_last=True)
    threads: int = _is(
        1, v.whole(1, 1024), DEVICE, "torch threads in each process that runs the model",
        is_last=True)

    @property
    def served(self) -> bool:
        """Whether an agent of ours answers."""
        return self.transport not in ("local", WEB)

    @property
    def is_local(self) -> bool:
        """Whether each observer runs the model itself."""
        return self.transport == "local"

    @property
    def fixed_wait_ms(self) -> float:
        return 0 if self.max_wait_ms == "auto" else self.max_wait_ms

    @property
    def agent_names(self) -> list[str]:
        if not self.served:
            return []
        return ["agent"] if self.agents == 1 else [f"agent{k + 1}" for k in range(self.agents)]

    def device_of(self, index: int) -> str:
        """The device of the nth agent, or with `local` of the nth observer."""
        devices = v.split_devices(self.device)
        name = devices[index % len(devices)]
        return name if self.served or name.startswith("cuda") else "cpu"


@dataclass(frozen=True, kw_only=True)
class LoadSettings:
    """Who sends requests, and when."""

    world_size: int = _is(
        10, v.whole(3, limits.PROCESSES, " (a coordinator, an agent and at least one observer)"),
        PROCESSES, "processes in all: 1 + agents + observers", tags=Tag.CAPACITY | Tag.FORECAST)
    observers: int = _is(
        8, v.whole(1, limits.PROCESSES - 2), PROCESSES,
        "observer processes; an alternative to world_size", tags=Tag.CAPACITY | Tag.FORECAST)
    target: str | None = _is(
        None, target.url, PROCESSES,
        "someone else's server, in place of our agent: ws://HOST:PORT (openpi) or "
        "http://HOST:PORT/v2/models/NAME", tags=Tag.SECRET, is_last=True)
    think_ms: float = _is(
        0.0, v.number(0, DAY_S), LOAD, "work for each state before it is sent", tags=Tag.THINKING)
    think: str = _is(
        "spin", v.choice("spin", "sleep", "parallel"), LOAD,
        "spin uses the CPU, sleep does not, and parallel makes each game an emulated worker",
        "spin, or parallel with think_from", tags=Tag.THINKING)
    think_from: str | None = _is(
        None, v.plain, LOAD, "draw think times and request sizes from this run or recording",
        tags=Tag.THINKING | Tag.PATH)
    in_flight: int = _is(
        1, v.whole(1, limits.SLOTS), LOAD, "independent games an observer plays",
        "1, or 64 with rate", tags=Tag.CAPACITY | Tag.FORECAST)
    states_per_request: int = _is(
        1, v.whole(1, 1 << 20), LOAD, "states in a request; with worker or think_from, the most",
        tags=Tag.CAPACITY | Tag.THINKING | Tag.PER_MODEL)
    model_copies: int = _is(
        1, v.whole(1, 1024), LOAD, "copies of the model, as in a league; the games share them out")
    rate: float | None = _is(
        None, v.number(0.001, limits.RATE), LOAD, "open loop: requests a second, in total",
        tags=Tag.FORECAST)
    arrivals: str = _is(
        "poisson", v.choice("poisson", "even"), LOAD, "spacing of an open loop: poisson or even",
        tags=Tag.FORECAST)
    worker: str | None = _is(
        None, v.reference, LOAD, "your own loop: FILE.py:NAME or MODULE:NAME",
        tags=Tag.THINKING | Tag.CODE, is_last=True)
    control_hz: float | None = _is(
        None, v.number(0.01, 10_000), ROBOTS,
        "make each game a robot that needs an action this many times a second")
    chunk: int = _is(
        1, v.whole(1, 10_000), ROBOTS, "actions in a reply")
    refill: int = _is(
        0, v.whole(0, 10_000), ROBOTS, "a robot asks again when this many actions are left",
        "half of chunk")

    @property
    def load(self) -> float:
        """For ordering points: the offered rate, or without one the requests in flight."""
        return self.rate or self.observers * self.in_flight

    @property
    def robots(self) -> int:
        return self.observers * self.in_flight if self.control_hz else 0

    @property
    def cycle_s(self) -> float:
        """The time between a robot's requests, while it does not starve."""
        return (self.chunk - self.refill) / (self.control_hz or 1)

    @property
    def reply_within_s(self) -> float:
        """A refill above half a chunk gains nothing, since so slow a reply leaves too little."""
        return (min(self.refill, self.chunk // 2) + 1) / (self.control_hz or 1)

    @property
    def demand_per_s(self) -> float:
        """The fewest replies a second that keep all robots moving."""
        longest_cycle = self.chunk - min(self.refill, self.chunk // 2)
        return self.robots * (self.control_hz or 0) / longest_cycle

    @property
    def is_emulated(self) -> bool:
        """Whether each game stands for a worker with a core of its own."""
        return self.think == "parallel"

    @property
    def waits_for_each_reply(self) -> bool:
        """Whether every worker thinks and waits in turn, so that its round is the sum of both."""
        return self.is_emulated or (self.in_flight == 1 and not self.rate)

    @property
    def thinks(self) -> bool:
        """Whether the settings ask for thinking, apart from that of a worker or an environment."""
        return bool(self.think_ms or self.think_from)

    @property
    def fewest_states(self) -> int:
        """The fewest states in one request."""
        return 1 if self.worker or self.think_from else self.states_per_request


@dataclass(frozen=True, kw_only=True)
class LearnerSettings:
    """The process that trains on what the observers play, if there is one."""

    train_batch: int | None = _is(
        None, v.whole(1, 1 << 24), LEARNER,
        "add a learner, which takes a step and publishes weights for each so many states played")
    train_ms: float | None = _is(
        None, v.number(0, 1e6), LEARNER,
        "a step only waits this long for each state, in place of real training", "real training")
    train_queue: int = _is(
        2, v.whole(0, 1024), LEARNER,
        "batches that may wait for the learner before observers block; 0 makes them take turns")
    train_device: str | None = _is(
        None, v.real_device, LEARNER, "where real steps run: auto, cpu, cuda or cuda:N",
        "the first agent's")

    @property
    def takes_turns(self) -> bool:
        """Whether playing stops while the learner trains."""
        return bool(self.train_batch) and not self.train_queue

    @property
    def trains_for_real(self) -> bool:
        return bool(self.train_batch) and self.train_ms is None


@dataclass(frozen=True, kw_only=True)
class LengthSettings:
    """How long a point is measured."""

    episodes: int = _is(
        10, v.whole(1, limits.REQUESTS), LENGTH, "measured episodes for each observer")
    steps: int = _is(
        100, v.whole(1, limits.REQUESTS), LENGTH, "requests in an episode")
    duration_s: float | None = _is(
        None, v.number(0.001, DAY_S), LENGTH, "measure this long, instead of episodes x steps",
        "none; 3 with emulated workers, and with robots at least six chunks")
    warmup_s: float = _is(
        0.5, v.number(0, DAY_S), LENGTH, "unmeasured load before the window",
        "0.5, and with robots at least one and a half chunks")


@dataclass(frozen=True, kw_only=True)
class Point(ModelSettings, LengthSettings, ServerSettings, LoadSettings, LearnerSettings):
    """One combination of the settings that can be swept."""

    def part(self, kind: type[Part]) -> Part:
        """A copy of one part, without the other settings."""
        return kind(**{row.name: getattr(self, row.name) for row in fields(kind)})

    def uses(self, name: str) -> bool:
        """A setting of our agent does nothing for a target."""
        return not (self.target and SETTINGS[name].part is ServerSettings)

    @property
    def needs_processes(self) -> bool:
        """Whether a heavier load needs more observers, since each has work of its own to do."""
        return bool(self.worker or self.env or self.thinks) and not self.is_emulated

    @property
    def observer_names(self) -> list[str]:
        return [f"observer{rank}" for rank in range(1 + self.agents, self.world_size)]

    @property
    def ranks(self) -> dict[str, int]:
        """Every process by name. With `local` or a target, the agents' ranks stay empty.

        The learner has no rank of its own, and starts beside the first agent.
        """
        agents = {name: 1 + k for k, name in enumerate(self.agent_names)}
        observers = {name: 1 + self.agents + i for i, name in enumerate(self.observer_names)}
        learner = {"learner": 1} if self.train_batch else {}
        return {"coordinator": 0, **agents, **observers, **learner}

    @property
    def roles(self) -> dict[str, Role]:
        """The role of every process, in the order of `ranks`."""
        roles: dict[str, Role] = {"coordinator": "coordinator"}
        for name in self.agent_names:
            roles[name] = "agent"
        for name in self.observer_names:
            roles[name] = "observer"
        if self.train_batch:
            roles["learner"] = "learner"
        return roles

    @property
    def learner_device(self) -> str:
        return self.train_device or v.split_devices(self.device)[0]

    @property
    def steps_to_settle(self) -> int:
        """The learner's first steps, which are not measured: its queue is still filling."""
        return 1 + min(self.train_queue, limits.SETTLING_STEPS)

    @property
    def model_runners(self) -> list[str]:
        """The processes that run the model."""
        return self.observer_names if self.is_local else self.agent_names

    def observers_of(self, agent: int) -> list[str]:
        return self.observer_names[agent :: self.agents]

    def supply(self, agent: int = 0) -> int:
        """The most states that can be in flight to one agent."""
        return len(self.observers_of(agent)) * self.in_flight * self.states_per_request

    def batch_limit(self, agent: int = 0) -> int:
        """The most states that one batch can hold."""
        if self.served and not self.batch:
            return self.states_per_request
        if self.served and self.max_batch:
            return min(self.supply(agent), self.max_batch)
        requests = self.in_flight * (len(self.observers_of(agent)) if self.served else 1)
        if self.overlap:  # one half is gathered while the other runs
            requests = -(-requests // 2)
        return requests * self.states_per_request


@dataclass(frozen=True)
class Options:
    """The settings that hold for a whole run."""

    master_addr: str = _is(
        "127.0.0.1", v.plain, RUN, "where a local launch meets; torchrun's address wins",
        tags=Tag.RESUME)
    master_port: int | None = _is(
        None, v.whole(1, 65_535), RUN, "its port", "29501, or a free one", tags=Tag.RESUME)
    config: str | None = _is(
        None, v.plain, RUN, "a YAML file of settings, or a shipped scenario's name")
    model_args: ModelArgs | None = _is(  # noqa: RUF009
        None, v.json_object, RUN, "keyword arguments for your model, as JSON",
        tags=Tag.ENGINE | Tag.PER_MODEL)
    repeats: int = _is(
        1, v.whole(1, limits.REPEATS), RUN, "runs of each point, interleaved, in fresh processes")
    timeout_s: float = _is(
        60.0, v.number(1, DAY_S), RUN, "how long a process may make no progress",
        tags=Tag.ENGINE | Tag.RESUME)
    run_dir: str | None = _is(
        None, v.plain, RUN, "a new folder for all outputs", "reports/TIMESTAMP", tags=Tag.PATH)
    output_file_path: str = _is(
        "benchmark_report.json", v.plain, RUN, "where a copy of report.json goes",
        tags=Tag.PATH | Tag.RESUME)
    trace_requests: int = _is(
        5000, v.whole(0, limits.REQUESTS), RUN, "requests of each point to show in the trace")
    profile: bool = _is(
        False, v.boolean, RUN, "add a separate pass under torch.profiler")
    clock_skew_s: float = _is(
        0.0, v.number(0, DAY_S), RUN,
        "add rank x this, and some drift, to each clock, to watch the correction work")
# fmt: on


@dataclass(frozen=True)
class Setting:
    name: str
    parse: Callable[[str], Any]
    group: str
    help: str
    shown: str
    tags: Tag
    part: type  # the class that declares it

    @property
    def sweeps(self) -> bool:
        return self.part is not Options

    def read(self, text: str, where: str = "") -> Any:
        """Parse one value. `where` names its origin if that is not a flag."""
        try:
            if not text.strip():
                raise ValueError("the value is empty")
            return self.parse(text.strip())
        except ValueError as error:
            shown = text if len(text) < 200 else text[:200] + "..."
            shown = "" if Tag.SECRET in self.tags else f" {shown!r}"
            raise BadInput(f"{where or '--'}{self.name}{shown}: {error}") from None

    def comma_warning(self, text: str) -> str | None:
        """A warning, if this sweep could be one number with a decimal or a thousands' comma."""
        if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+(\.\d+)?", text):
            meant = text.replace(",", "")
        elif re.fullmatch(r"\d+,\d+", text):
            meant = text.replace(",", ".")
        else:
            return None
        try:
            value = self.parse(meant)
        except ValueError:
            return None
        if isinstance(value, str) or ("." in meant and isinstance(value, int)):
            return None
        return (
            f"The comma makes {self.name} {text} a sweep of {text.replace(',', ' and ')}; "
            f"one number is written {meant}"
        )


def _setting(row: Field[Any]) -> Setting:
    part = next(each for each in (*Point.__bases__, Options) if row in fields(each))
    return Setting(row.name, part=part, **row.metadata["row"])


# Inheritance orders a point's fields by part. Labels, sweeps and saved files follow `--help`.
Point.__dataclass_fields__ = {
    row.name: row for row in sorted(fields(Point), key=lambda row: row.metadata["order"])
}
SETTINGS = {row.name: _setting(row) for row in (*fields(Point), *fields(Options))}


def names_of(*kinds: type | str | Tag) -> tuple[str, ...]:
    """The settings that have any of these parts, groups or tags, in the order of `kinds`."""
    names = (
        name
        for kind in kinds
        for name, setting in SETTINGS.items()
        if kind in (setting.part, setting.group, *setting.tags)
    )
    return tuple(dict.fromkeys(names))


def lookup(key: str, where: str = "") -> Setting:
    name = key.replace("-", "_")
    if name in SETTINGS:
        return SETTINGS[name]
    hint = did_you_mean(name.lower().strip("_"), SETTINGS, cutoff=0.5)
    raise BadInput(f"{where}unknown setting {key[:100]!r}; {hint}")


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    near = difflib.get_close_matches(word[:100], known, n=1, cutoff=cutoff)
    return f"did you mean {near[0]}?" if near else "see --help"
