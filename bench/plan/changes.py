"""A point with some of its settings changed, as a finding proposes."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bench.errors import BadInput
from bench.plan import rules
from bench.plan.settings import SETTINGS, Options, Point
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


def as_flags(changes: Mapping[str, Any]) -> str:
    return " ".join(f"--{name} {to_text(value)}" for name, value in changes.items())
