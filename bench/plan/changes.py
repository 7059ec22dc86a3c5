"""Change some settings of a point, and write such changes as flags."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any

from bench.errors import BadInput
from bench.plan import rules
from bench.plan.settings import SETTINGS, ModelSettings, Options, Point, Tag, names_of
from bench.plan.values import to_text


def apply(point: Point, changes: Mapping[str, Any]) -> Point:
    changed = replace(point, **changes)
    if "world_size" in changes:
        return replace(changed, observers=changed.world_size - 1 - changed.agents)
    return replace(changed, world_size=1 + changed.agents + changed.observers)


def is_valid(point: Point, changes: Mapping[str, Any], options: Options) -> bool:
    """Whether each is a real change, and a plan would accept them together."""
    if any(getattr(point, name) == value for name, value in changes.items()):
        return False
    try:
        for name, value in changes.items():
            SETTINGS[name].read(to_text(value))
        rules.check(apply(point, changes), options)
    except BadInput:
        return False
    return True


def other_queue(point: Point) -> dict[str, Any]:
    """The change that makes observers and learner take turns, or stop doing so."""
    return {"train_queue": 1 if point.takes_turns else 0}


def as_flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{name} {to_text(value)}" for name, value in changes.items())


def flags_of(point: Point, options: Options) -> str:
    """The flags with which `run` measures that point."""
    if not point.served:  # leave out what only an agent would use
        device = point.device if point.device_of(0) != "cpu" else Point.device
        defaults = {name: getattr(Point, name) for name in names_of(Tag.NEEDS_AGENT)}
        point = replace(point, device=device, **defaults)
    names = [name for name in asdict(point) if name != "world_size" and point.uses(name)]
    return shlex.join(_differing(point, names, options))


def forward_command(point: Point, options: Options) -> str:
    """The command that times that point's model, on whatever device it is run."""
    flags = _differing(point, names_of(ModelSettings), options)
    return shlex.join(["actorbench", "forward", *flags])


def _differing(point: Point, names: Iterable[str], options: Options) -> list[str]:
    default, words = replace(Point(), width=point.out_features), []
    for name in names:
        # The default is a world size, so it means fewer observers when there are more agents.
        is_needed = name == "observers" and point.agents > 1
        is_needed |= name == "think" and bool(point.think_from)
        is_needed |= name == "in_flight" and bool(point.rate)
        is_needed |= name == "episodes" and point.is_emulated and not point.duration_s
        if point.control_hz:  # their defaults follow from the chunk
            is_needed |= name in ("refill", "warmup_s") or (
                name == "steps" and not point.duration_s
            )
        if is_needed or getattr(point, name) != getattr(default, name):
            words += [f"--{name}", to_text(getattr(point, name))]
    if options.model_args:
        words += ["--model_args", to_text(options.model_args)]
    return words
