"""The settings of a `bench.Server`: its engine from its arguments, and its code from a point."""

import json
import os
from collections import UserString
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from msgspec import structs

from bench.errors import BadInput
from bench.plan import rules
from bench.plan.config import read_config
from bench.plan.engine import EngineSpec, engine_spec
from bench.plan.settings import (
    SETTINGS,
    ModelSettings,
    Options,
    Point,
    ServerSettings,
    Tag,
    lookup,
    names_of,
)
from bench.plan.sweep import point_of
from bench.plan.values import file_of, split_devices, to_text

SERVER_TAKES = names_of(ModelSettings, Tag.ENGINE, Tag.CAPACITY, ServerSettings)
_EACH_MODEL_TAKES = names_of(ModelSettings, Tag.PER_MODEL)
_SIZES = {"observers", "world_size"}
_FEWEST_CLIENTS = 256  # of each model, unless an argument limits them
_LARGEST_GROWN_BATCH = 4096
_TRANSPORTS = ("shm", "tcp")
_LONGEST_LINE = 100


@dataclass(frozen=True)
class Objects:
    """What the caller gave as objects rather than as text."""

    model_name: str | None = None
    takes_args: bool = False  # whether that model is a function that makes one
    has_example: bool = False
    # Whether the model could have a method of that name. Only an object can show that it has none.
    may_have: Callable[[str | None], bool] = bool


@dataclass(frozen=True)
class ServerPlan:
    engine: EngineSpec  # of the first agent
    timeout_s: float
    warnings: tuple[str, ...]
    values: dict[str, Any]  # the settings that arguments and the config gave
    was_sized: bool  # whether `observers` was an argument
    is_open: bool


def plan_server(
    settings: Mapping[str, Any], objects: Objects, has_address: bool, is_open: bool = False
) -> ServerPlan:
    """Check a server's arguments, which are those of `bench.run` and override their `config`.

    If it `is_open` to anyone, as for `serve`, `observers` only sizes its batches.
    """
    texts = _as_texts(settings)
    given = {
        name: SETTINGS[name].read(text) for name, text in texts.items() if name in SERVER_TAKES
    }
    _check_given(given, objects, has_address)
    if has_address:
        given["transport"] = "tcp"
    values: dict[str, Any] = {"transport": "shm", "max_wait_ms": "auto"}
    warnings: list[str] = []
    if "config" in texts:
        values |= _from_config(texts["config"], _overridden(given, objects), warnings)
    values |= given
    values.setdefault("agents", len(split_devices(values.get("device") or "auto")))
    if objects.has_example:
        values["env"], values["example"] = given.get("env"), None
    elif objects.model_name and not (
        objects.takes_args or values.keys() & {"state_size", "env", "example"}
    ):
        raise BadInput(f"pass example= with the {objects.model_name}: one state, without a batch")
    plan = _plan(values, objects, bool(given.keys() & _SIZES), is_open)
    # A config file's seed only makes the model.
    engine = structs.replace(plan.engine, sampling_seed=given.get("seed"))
    return replace(plan, engine=engine, warnings=tuple(warnings))


def plan_added_model(
    server: ServerPlan, settings: Mapping[str, Any], objects: Objects
) -> EngineSpec:
    """A further model has the server's settings, except for those given, and for `model_args`."""
    given = {name: SETTINGS[name].read(text) for name, text in _as_texts(settings).items()}
    shared = [name for name in given if name not in _EACH_MODEL_TAKES]
    if given.get("precision") == "tf32" != server.engine.model.precision:
        shared.append('precision="tf32"')  # torch has one switch for the whole process
    if shared:
        raise BadInput(f"{shared[0]} holds for all of a server's models, so add cannot set it")
    _check_given(given, objects, has_address=False)
    if file_of(given.get("model")):  # the agent may be in another folder
        given["model"] = os.path.join(os.getcwd(), given["model"])
    values = server.values | {"model_args": None} | ({"env": None} if objects.has_example else {})
    values["example"] = None
    if not objects.may_have(values.get("model_method")):
        values["model_method"] = None
    engine = _plan(values | given, objects, server.was_sized, server.is_open).engine
    return structs.replace(engine, sampling_seed=server.engine.sampling_seed)


def _as_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    return {lookup(key).name: to_text(v) for key, v in settings.items() if v is not None}


def _plan(values: dict[str, Any], objects: Objects, was_sized: bool, is_open: bool) -> ServerPlan:
    if objects.model_name:
        values = values | {"model": f"<{objects.model_name}>"}
    options = Options(**{name: v for name, v in values.items() if not SETTINGS[name].sweeps})
    chosen = {name: value for name, value in values.items() if SETTINGS[name].sweeps}
    is_sized = any(values.get(name) for name in _SIZES)
    point = point_of(chosen if is_sized else chosen | {"observers": 8 * (values["agents"] or 1)})
    _check(point, options, objects)
    declared, limit, grows_to = point.observers * point.in_flight, point.batch_limit(), 0
    clients = declared if was_sized and not is_open else max(declared, _FEWEST_CLIENTS)
    # More clients may come than a config's `observers`, so batches may grow past that number.
    # With overlap they may not: it was tuned for batches of half that number.
    if point.batch and not (was_sized or (is_sized and point.overlap)):
        supply = clients * point.states_per_request
        limit = min(point.max_batch, supply) if point.max_batch else limit
        grows_to = 0 if point.max_batch else min(supply, _LARGEST_GROWN_BATCH)
    engine = structs.replace(
        engine_spec(point, model_args=options.model_args),
        # Each client has one request in flight, of any size up to the most.
        clients=clients,
        games=1,
        fewest_states=1,
        batch_limit=limit,
        grows_to=grows_to,
        expects_full_batches=False,
    )
    return ServerPlan(engine, options.timeout_s, (), values, was_sized, is_open)


def server_lines(
    point: Point, options: Options, is_one_host: bool = True, config: str | None = None
) -> str:
    """The code that starts a server with that point's settings, or with a config that has them."""
    chosen = {"config": config} if config else _differing(point, options)
    if not is_one_host:
        chosen["address"] = "0.0.0.0"
    # Unlike repr, JSON gives a string the quotes that formatters prefer.
    words = [
        f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        for name, value in chosen.items()
    ]
    opening = f"with bench.Server({', '.join(words)}) as server:"
    if len(opening) > _LONGEST_LINE:
        opening = "\n".join(["with bench.Server(", *_filled(words), ") as server:"])
    clients = point.observers * point.in_flight
    who = "workers" if point.is_emulated or point.in_flight == 1 else "requests in flight"
    who = "robots" if point.control_hz else who
    use = f"    infer = server.client()  # one for each of {clients:,} {who}; reply = infer(state)"
    return "\n".join(["import bench", opening, use])


class _Code(UserString):
    """Text that is written into the server's code without quotes."""


def _filled(words: list[str]) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(f"{lines[-1]} {word},") <= _LONGEST_LINE:
            lines[-1] += f" {word},"
        else:
            lines.append(f"    {word},")
    return lines


def _differing(point: Point, options: Options) -> dict[str, Any]:
    usual = Point(transport="shm", max_wait_ms="auto", width=point.out_features)
    default = {**vars(usual), **vars(Options())}
    values = {**vars(point), **vars(options)}
    for name in ("transport", "device"):
        values[name] = _for_a_server(name, values[name])
    if point.example:  # a server takes the state itself
        values["example"] = _Code(point.example.rpartition(":")[2] + "()")
    return {
        name: values[name]
        for name in SERVER_TAKES
        if name == "observers" or (values[name] != default[name] and name != "world_size")
    }


def _for_a_server(name: str, value: Any) -> Any:
    """The value that a server uses instead of a transport or device that only a benchmark has."""
    if name == "transport" and value not in _TRANSPORTS:
        return "shm"
    return "auto" if name == "device" and "sim:" in (value or "") else value


def _overridden(given: Mapping[str, Any], objects: Objects) -> set[str]:
    """The settings that arguments override, and that a config file therefore cannot set."""
    names = set(given)
    if names & _SIZES:
        names |= _SIZES
    if objects.model_name:
        names |= {"model"} if objects.takes_args else {"model", "model_args"}
    return names


def _from_config(config: str, overridden: set[str], warnings: list[str]) -> dict[str, Any]:
    values = {}
    for name, swept in read_config(config).values.items():
        if name not in SERVER_TAKES or name in overridden:
            continue
        values[name], *others = (_for_a_server(name, value) for value in swept)
        if any(other != values[name] for other in others):
            raise BadInput(
                f"{config} sweeps {name} over {to_text(swept)}, but a server has one value; "
                f"pass it as {name}=..."
            )
        if values[name] not in swept:
            warnings.append(
                f"{config} has {name} {to_text(swept)}, which only the benchmark can use; "
                f"the server takes {values[name]}"
            )
    return values


def _check_given(given: Mapping[str, Any], objects: Objects, has_address: bool) -> None:
    if given.get("transport", "shm") not in _TRANSPORTS:
        raise BadInput(f"a server's transport is shm or tcp, not {given['transport']}")
    if has_address and given.get("transport") == "shm":
        raise BadInput("address= is for transport tcp, since shm cannot leave its host")
    if "sim:" in given.get("device", ""):
        raise BadInput("a simulated device answers only zeros, so a server cannot use one")
    if "observers" in given and "world_size" in given:
        raise BadInput("world_size and observers are alternatives; give one of them")
    if objects.model_name and not objects.takes_args and given.get("model_args"):
        raise BadInput(f"model_args is for a function that makes a model, not {objects.model_name}")


def _check(point: Point, options: Options, objects: Objects) -> None:
    if objects.has_example and not point.has_own_model:
        raise BadInput(f"example= is for your own model; {point.model} takes state_size=")
    rules.check(point, options)
    rules.check_sweep((point,), options)
    for file in map(file_of, (point.model, point.env, point.example)):
        if file and not os.path.isfile(file):
            raise BadInput(f"there is no file {file}")
