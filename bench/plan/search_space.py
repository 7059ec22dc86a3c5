"""The settings that `tune` may try: those that the user listed, and our own for the server."""

import itertools
import math
from collections.abc import Container, Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from bench.errors import BadInput
from bench.plan import changes, rules
from bench.plan.settings import USUAL_WAIT_MS, ModelSettings, Options, Point, Tag, names_of
from bench.store.curve import Curve

DEFAULTS = {"repeats": "5", "duration_s": "1.5", "warmup_s": "0.3"}
# Unless a flag or the YAML file names them, these are searched over values of our own.
SERVER_SETTINGS = names_of(Tag.TUNED)
_WAITS_MS = (0.0, 0.1, 0.2, 0.5, 1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0)
_MOST_STEPS = 4
_OBSERVERS, _IN_FLIGHT = (1, 2, 4, 8, 16), tuple(2**n for n in range(9))  # to try on a target
# What the best setting is compared with: what the user could have without tuning, or instead.
DEFAULT_SERVER, NO_SERVER, OTHER_QUEUE = "default server", "no server", "other queue"
_MOST_LOCAL_PARAMETERS = 500_000_000  # of all workers' own copies of the model


@dataclass(frozen=True)
class Space:
    given: tuple[Point, ...]  # every combination of the listed values; the first is the start
    listed: tuple[str, ...]  # the settings in which those differ
    free: tuple[str, ...]  # of SERVER_SETTINGS, and for robots `refill`
    options: Options
    direct: str | None = None  # the transport of a `bench.Server` on these hosts, if it can run

    def values_of(self, name: str) -> list[Any]:
        """The values that the user listed for a setting."""
        return list(dict.fromkeys(getattr(point, name) for point in self.given))

    def along(self, point: Point, name: str, curve: Curve | None) -> list[Point]:
        """The valid points that differ from `point` in that setting, and in no other."""
        values = _searched_values(point, name, curve) if name in self.free else self.values_of(name)
        moved = (self.moved(point, {name: value}) for value in values)
        return [each for each in dict.fromkeys(moved) if each and each != point]

    def moved(self, point: Point, wishes: Mapping[str, Any]) -> Point | None:
        """The point with those of the wishes that may be searched, or None if it is invalid."""
        wanted = asdict(point) | {
            name: value
            for name, value in wishes.items()
            if name in self.free or (name in self.listed and value in self.values_of(name))
        }
        # A listed setting may bring others with it, as `observers` does `world_size`.
        base = next(
            each
            for each in self.given
            if all(getattr(each, name) == wanted[name] for name in self.listed)
        )
        moved = self._canonical(replace(base, **{name: wanted[name] for name in self.free}))
        return moved if self._is_valid(moved) else None

    def holds(self, point: Point) -> bool:
        """Whether the search could have chosen it."""
        return self.moved(self.given[0], vars(point)) == point

    def rivals(self, best: Point, parameters: int | None) -> dict[str, Point]:
        """The set-ups to compare it with, under the same load. `parameters` are the model's."""
        untuned = {name: getattr(Point, name) for name in ("batch", *SERVER_SETTINGS)}
        untuned |= {
            name: getattr(self.given[0], name) for name in (*names_of(ModelSettings), "threads")
        }
        plain, found = replace(best, **untuned), {}
        if self.direct and best.served:
            transport = "tcp" if self.values_of("transport") == ["tcp"] else self.direct
            found[DEFAULT_SERVER] = replace(plain, transport=transport, max_wait_ms="auto")
            if not best.rate and (parameters or 0) * best.observers <= _MOST_LOCAL_PARAMETERS:
                found[NO_SERVER] = replace(plain, transport="local")
        if self.direct and best.train_batch:
            found[OTHER_QUEUE] = changes.apply(best, changes.other_queue(best))
        return {name: point for name, point in found.items() if self._is_valid(point)}

    def _is_valid(self, point: Point) -> bool:
        try:
            rules.check(point, self.options)
        except BadInput:
            return False
        return True

    def _canonical(self, point: Point) -> Point:
        """The canonical form of a point, so that equivalent settings are not tried twice."""
        unused: tuple[str, ...] = ()
        if not point.served:
            unused = SERVER_SETTINGS
        elif not point.batch:
            unused = names_of(Tag.NEEDS_AGENT)  # without batching, no limit or wait applies
        point = replace(point, **{n: getattr(Point, n) for n in unused if n in self.free})
        if "max_batch" in self.free and point.max_batch:
            limit = point.batch_limit()
            is_default = limit == replace(point, max_batch=None).batch_limit()
            return replace(point, max_batch=None if is_default else limit)
        return point


def loads_for_a_target(start: Point, named: Container[str]) -> tuple[str, tuple[Point, ...]]:
    """A setting of the load that the user has left open, and points with rising values of it."""
    is_sized = "observers" in named or "world_size" in named
    if start.needs_processes and not is_sized:
        return "observers", tuple(changes.apply(start, {"observers": n}) for n in _OBSERVERS)
    if start.needs_processes or start.rate or "in_flight" in named:
        return "", (start,)
    start = start if is_sized else changes.apply(start, {"observers": 1})
    counts = (n for n in _IN_FLIGHT if n * start.observers <= _IN_FLIGHT[-1] or n == 1)
    return "in_flight", tuple(replace(start, in_flight=n) for n in counts)


def _searched_values(point: Point, name: str, curve: Curve | None) -> list[object]:
    if name == "max_batch":
        return [None, *_batch_limits(point, curve)]
    if name == "max_wait_ms":
        return [*_waits_ms(point, curve), "auto"]
    return [False, True]


def _batch_limits(point: Point, curve: Curve | None) -> Iterator[int]:
    """Equal parts of what can be in flight, and the sizes just before the cost jumps."""
    supply, unit = point.supply(), point.states_per_request
    for doublings, parts in itertools.product(range(17), (2, 3)):
        share = 2 / (parts * 2**doublings)  # all, 2/3, 1/2, 1/3, 1/4 and so on
        yield math.ceil(supply // unit * share) * unit
    for size in _before_steps(curve) if curve else []:
        if unit <= size < supply:
            yield size // point.fewest_states * point.fewest_states


def _before_steps(curve: Curve) -> list[int]:
    """The sizes at which a state costs less than at the next known size, the cheapest first."""
    each_us = curve.state_cost_us
    found = [
        size for size, then in itertools.pairwise(curve.sizes) if each_us(size) < each_us(then)
    ]
    return sorted(found, key=each_us)[:_MOST_STEPS]


def _waits_ms(point: Point, curve: Curve | None) -> list[float]:
    """The waits worth trying, given how long the smallest and the largest batch take."""
    if not curve:
        return [0.0, USUAL_WAIT_MS]
    shortest = curve.cost_us(1) / 1e3 / 10
    longest = max(USUAL_WAIT_MS, 2 * curve.cost_us(point.batch_limit()) / 1e3)
    return [wait for wait in _WAITS_MS if not wait or shortest <= wait <= longest]
