"""The settings of a `bench.Server`: its engine from its arguments, and its code from a point."""

import json
import math
import os
from collections.abc import Mapping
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
from bench.plan.values import file_of, to_text

_SERVER_TAKES = names_of(ModelSettings, Tag.ENGINE, Tag.CAPACITY, ServerSettings)
_TRANSPORTS = ("shm", "tcp")
_LONGEST_LINE = 100


@dataclass(frozen=True)
class Objects:
    """What the caller gave as objects rather than as text."""

    model_name: str | None = None
    takes_args: bool = False  # whether that model is a function that makes one
    has_example: bool = False


@dataclass(frozen=True)
class ServerPlan:
    engine: EngineSpec
    timeout_s: float
    warnings: tuple[str, ...]


def plan_server(settings: Mapping[str, Any], objects: Objects, has_address: bool) -> ServerPlan:
    """Check a server's arguments, which are those of `bench.run` and override their `config`."""
    texts = {lookup(key).name: to_text(v) for key, v in settings.items() if v is not None}
    given = {
        name: SETTINGS[name].read(text) for name, text in texts.items() if name in _SERVER_TAKES
    }
    _check_given(given, objects, has_address)
    if has_address:
        given["transport"] = "tcp"
    values: dict[str, Any] = {}
    warnings: list[str] = []
    if "config" in texts:
        values = _from_config(texts["config"], _overridden(given, objects), warnings)
    values = {"transport": "shm", **values, **given}
    if objects.model_name:
        values["model"] = f"<{objects.model_name}>"
    if objects.has_example:
        values["env"] = given.get("env")
    elif objects.model_name and not (objects.takes_args or values.keys() & {"state_size", "env"}):
        raise BadInput(f"pass example= with the {objects.model_name}: one state, without a batch")
    options = Options(**{k: values.pop(k) for k in list(values) if not SETTINGS[k].sweeps})
    point = point_of(values)
    _check(point, options, objects)
    engine = structs.replace(
        engine_spec(point, model_args=options.model_args),
        sampling_seed=given.get("seed"),  # a config file's seed only makes the model
        # Each client has one request in flight, of any size up to the most.
        clients=point.observers * point.in_flight,
        games=1,
        fewest_states=1,
        expects_full_batches=False,
    )
    return ServerPlan(engine, options.timeout_s, tuple(warnings))


def server_lines(point: Point, options: Options, config: str | None = None) -> str:
    """The code that starts a server with that point's settings, or with a config that has them."""
    own, comment = point, []
    if point.agents > 1:
        own = replace(point, observers=math.ceil(point.observers / point.agents))
        own = replace(own, agents=1, device=_for_a_server("device", point.device_of(0)))
        comment = [f"# Start {point.agents} of these, each with its own device and workers."]
    if config:
        names = ("agents", "observers", "device") if point.agents > 1 else ()
        chosen = {"config": config, **{name: getattr(own, name) for name in names}}
    else:
        chosen = _differing(own, options)
    # Unlike repr, JSON gives a string the quotes that formatters prefer.
    words = [
        f"{name}={json.dumps(value, ensure_ascii=False) if isinstance(value, str) else value}"
        for name, value in chosen.items()
    ]
    opening = f"with bench.Server({', '.join(words)}) as server:"
    if len(opening) > _LONGEST_LINE:
        opening = "\n".join(["with bench.Server(", *_filled(words), ") as server:"])
    clients = own.observers * own.in_flight
    who = "workers" if own.is_emulated or own.in_flight == 1 else "requests in flight"
    use = f"    infer = server.client()  # one for each of {clients:,} {who}; reply = infer(state)"
    return "\n".join(["import bench", *comment, opening, use])


def _filled(words: list[str]) -> list[str]:
    lines: list[str] = []
    for word in words:
        if lines and len(f"{lines[-1]} {word},") <= _LONGEST_LINE:
            lines[-1] += f" {word},"
        else:
            lines.append(f"    {word},")
    return lines


def _differing(point: Point, options: Options) -> dict[str, Any]:
    default = {**vars(Point(transport="shm", width=point.out_features)), **vars(Options())}
    values = {**vars(point), **vars(options)}
    for name in ("transport", "device"):
        values[name] = _for_a_server(name, values[name])
    return {
        name: values[name]
        for name in _SERVER_TAKES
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
    if names & {"observers", "world_size"}:
        names |= {"observers", "world_size"}
    if objects.model_name:
        names |= {"model"} if objects.takes_args else {"model", "model_args"}
    return names


def _from_config(config: str, overridden: set[str], warnings: list[str]) -> dict[str, Any]:
    values = {}
    for name, swept in read_config(config).values.items():
        if name not in _SERVER_TAKES or name in overridden:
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
    if point.agents > 1:
        raise BadInput(
            f"a server has one agent, not {point.agents}; start one for each device, each with "
            "agents=1, its own device= and its share of the observers"
        )
    if objects.has_example and not point.has_own_model:
        raise BadInput(f"example= is for your own model; {point.model} takes state_size=")
    rules.check(point, options)
    rules.check_sweep((point,), options)
    for file in map(file_of, (point.model, point.env)):
        if file and not os.path.isfile(file):
            raise BadInput(f"there is no file {file}")
