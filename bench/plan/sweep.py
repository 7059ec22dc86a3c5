"""Merge flags, YAML and defaults, and expand a sweep into validated points."""

import itertools
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bench.errors import BadInput
from bench.plan import changes, limits, rules
from bench.plan.config import read_config
from bench.plan.settings import (
    DAY_S,
    SETTINGS,
    WEB,
    Options,
    Point,
    ServerSettings,
    lookup,
    names_of,
)
from bench.plan.values import DEFAULT, to_text
from bench.store.headers import ThinkTimes

FLEET_SIZES = ("in_flight", "observers", "world_size")  # each sets the number of robots
ALTERNATIVES = [({"world_size"}, {"observers"}), ({"duration_s"}, {"episodes", "steps"})]
Chosen = dict[str, list[Any]]


@dataclass(frozen=True)
class Plan:
    points: tuple[Point, ...]
    swept: tuple[str, ...]
    options: Options
    warnings: tuple[str, ...] = ()
    named: tuple[str, ...] = ()  # the points' settings that were not left to their defaults
    think_times: dict[str, ThinkTimes] = field(default_factory=dict)  # by their `--think_from`

    def label(self, index: int) -> str:
        return describe(self.points[index], self.swept)

    def with_point(self, point: Point) -> "Plan":
        """The plan with one more point. Whatever now differs between the points is swept."""
        differing = {
            name for name, value in asdict(point).items() if value != getattr(self.points[0], name)
        }
        if "observers" in differing and "agents" not in differing:
            # They are two ways to say one thing.
            differing.remove("observers" if "world_size" in self.swept else "world_size")
        swept = tuple(name for name in SETTINGS if name in differing or name in self.swept)
        return checked(replace(self, points=(*self.points, point), swept=swept))


def describe(point: Point, names: Iterable[str]) -> str:
    return " ".join(f"{name}={to_text(getattr(point, name))}" for name in names if point.uses(name))


def make_plan(flags: Mapping[str, str], defaults: Mapping[str, str] | None = None) -> Plan:
    """Flags beat the YAML file, which beats `defaults`, which beat the table's."""
    warnings = _comma_warnings(flags)
    try:
        given = _parse(flags)
    except BadInput as error:
        raise BadInput(". ".join([str(error), *warnings])) from None
    layers = [_parse(defaults or {})]
    if "config" in given:
        config = read_config(given["config"][0])
        layers.append(config.values)
        warnings += config.warnings
    chosen: Chosen = {}
    for layer in [*layers, given]:
        chosen = _overlay(chosen, layer)

    options = Options(**{k: values[0] for k, values in chosen.items() if not SETTINGS[k].sweeps})
    axes = {name: chosen[name] for name in SETTINGS if name in chosen and SETTINGS[name].sweeps}
    count = math.prod(len(values) for values in axes.values())
    if count > limits.POINTS:
        raise BadInput(f"the sweep has {count:,} points, past the limit of {limits.POINTS:,}")
    points = tuple(point_of(dict(zip(axes, row))) for row in itertools.product(*axes.values()))
    swept = tuple(name for name, values in axes.items() if len(values) > 1)
    if all(point.target for point in points):
        swept = tuple(filter(points[0].uses, swept))
        if unused := [
            name for name in names_of(ServerSettings) if name in given.keys() - {"device"}
        ]:
            raise BadInput(
                f"--{unused[0]} is a setting of our agent, and a target has its own; to measure "
                "both, give --target default,URL"
            )
    if any(point.target for point in points):  # once, whatever is swept for our agent
        points = tuple(p for i, p in enumerate(points) if not (p.target and p in points[:i]))
    return checked(
        Plan(points, swept, options, (*warnings, *_shape_warnings(axes)), named=tuple(axes))
    )


def with_think_times(plan: Plan, found: dict[str, ThinkTimes]) -> Plan:
    """The plan with what its `--think_from` names, and with room for the largest request."""
    points = []
    for point in plan.points:
        if point.think_from:
            times = found[point.think_from]
            if 1 < point.states_per_request < max(times.states):
                raise BadInput(
                    f"--think_from {point.think_from} has requests of {max(times.states)} states, "
                    f"but --states_per_request is {point.states_per_request}; leave that out"
                )
            point = replace(point, states_per_request=max(point.states_per_request, *times.states))
            rules.check_think_times(point, times, plan.options)
        points.append(point)
    return checked(replace(plan, points=tuple(points), think_times=found))


def checked(plan: Plan) -> Plan:
    for index, point in enumerate(plan.points):
        try:
            rules.check(point, plan.options)
        except BadInput as error:
            raise BadInput(f"at {plan.label(index)}: {error}" if plan.swept else error) from None
    rules.check_sweep(plan.points, plan.options)
    return plan


def _parse(flags: Mapping[str, str]) -> Chosen:
    parsed = {}
    for key, text in flags.items():
        setting = lookup(key)
        parts = text.split(",") if setting.sweeps else [text]
        parsed[setting.name] = [
            None if part == DEFAULT and len(parts) > 1 else setting.read(part) for part in parts
        ]
    return parsed


def _overlay(below: Chosen, above: Chosen) -> Chosen:
    dropped: set[str] = set()
    for one, other in ALTERNATIVES:
        if one & above.keys() and other & above.keys():
            first, second = min(one), min(other & above.keys())
            raise BadInput(f"{first} and {second} are alternatives; give one of them")
        if one & above.keys():
            dropped |= other
        elif other & above.keys():
            dropped |= one
    return {name: values for name, values in below.items() if name not in dropped} | above


def point_of(given: Mapping[str, Any]) -> Point:
    """Fill in the defaults that follow from other settings."""
    values = {name: value for name, value in given.items() if value is not None}
    if "target" in values:
        device = values.get("device", "")  # on which `--model` gives the answers to check
        values = {name: v for name, v in values.items() if name not in names_of(ServerSettings)}
        values["transport"] = WEB
        if re.fullmatch(r"cuda(:\d+)?", device):
            values["device"] = device
    if "observers" not in values:
        values.setdefault("world_size", Point.world_size)
    values.setdefault("width", values.get("out_features", Point.out_features))
    values.setdefault("in_flight", 64 if "rate" in values else 1)
    if "think_from" in values and "rate" not in values:
        values.setdefault("think", "parallel")
    # Episodes count for an observer, so each of its many workers would get only a few requests.
    if values.get("think") == "parallel" and not values.keys() & {"episodes", "steps"}:
        values.setdefault("duration_s", 3.0)
    values.setdefault("refill", values.get("chunk", Point.chunk) // 2)
    if "control_hz" in values:
        chunk_s = values.get("chunk", Point.chunk) / values["control_hz"]
        values.setdefault("warmup_s", min(max(round(1.5 * chunk_s, 3), Point.warmup_s), DAY_S))
        if not values.keys() & {"episodes", "steps"}:
            values.setdefault("duration_s", min(max(round(6 * chunk_s, 3), 3.0), DAY_S))
    return changes.apply(Point(), values)


def _comma_warnings(flags: Mapping[str, str]) -> list[str]:
    """Flags sweep with commas, so warn only of text that is an unlikely sweep, such as 1,000."""
    odd = {key: text for key, text in flags.items() if re.search(r",0\d", text)}
    warnings = (lookup(key).comma_warning(text) for key, text in odd.items() if lookup(key).sweeps)
    return [warning for warning in warnings if warning]


def _shape_warnings(axes: Chosen) -> tuple[str, ...]:
    sizes = [size or Point.state_size for size in axes.get("state_size", [])]
    if len(sizes) < 2 or any("-" in size for size in sizes):
        return ()
    return (
        f"--state_size {','.join(sizes)} runs as a sweep of {len(sizes)} sizes; "
        f"one shape is written {'-'.join(sizes)}",
    )
