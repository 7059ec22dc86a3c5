"""The points that `advise` measures: one workload, with and without a server."""

import contextlib
from dataclasses import replace

from bench.errors import BadInput
from bench.plan import rules
from bench.plan.settings import Point
from bench.plan.sweep import Plan, checked

DEFAULTS = {"repeats": "5", "duration_s": "2"}
SWEPT = ("transport", "max_wait_ms", "in_flight", "cuda_graphs")
_MANY_GAMES = 16


def workload_of(plan: Plan) -> Point:
    """The settings that `advise` chooses itself may be swept, as a scenario's are; no others."""
    first = plan.points[0]
    if others := [name for name in plan.swept if name not in SWEPT or name == "in_flight"]:
        raise BadInput(f"advise takes one workload, but {others[0]} is swept; give one value")
    if first.rate:
        raise BadInput("advise finds the highest rate, so it cannot take --rate")
    wait_ms = max(point.max_wait_ms for point in plan.points) or Point.max_wait_ms
    return replace(first, transport="rpc", cuda_graphs=False, max_wait_ms=wait_ms)


def alternatives(plan: Plan, direct: str, on_cuda: bool) -> Plan:
    """The first point is the baseline."""
    base = workload_of(plan)
    local, server = replace(base, transport="local"), replace(base, transport=direct)
    at_once = replace(server, max_wait_ms=0.0)
    points = [local, base, replace(base, max_wait_ms=0.0), server, at_once]
    games = max(_MANY_GAMES, base.in_flight * 4)
    with contextlib.suppress(BadInput):  # a worker blocks, and huge states may pass a limit
        rules.check(replace(at_once, in_flight=games), plan.options)
        points.insert(1, replace(local, in_flight=games))
        points.append(replace(at_once, in_flight=games))
    if on_cuda:
        points += [replace(p, cuda_graphs=True) for p in points if p.transport == direct]
    points = list(dict.fromkeys(points))
    swept = tuple(name for name in SWEPT if len({getattr(p, name) for p in points}) > 1)
    return checked(Plan(tuple(points), swept, plan.options, plan.warnings))
