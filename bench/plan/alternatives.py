"""The points that `advise` measures: one workload, with and without a server."""

from dataclasses import replace

from bench.errors import BadInput
from bench.plan import changes
from bench.plan.settings import SETTINGS, USUAL_WAIT_MS, Options, Point, Tag, names_of
from bench.plan.sweep import Plan, checked

DEFAULTS = {"repeats": "5", "duration_s": "2"}
_MANY_GAMES = 16


def workloads_of(plan: Plan) -> list[Point]:
    """A workload for each number of observers, the largest first."""
    # A scenario may sweep what `advise` chooses itself.
    may_differ = (*names_of(Tag.ADVISED), "observers", "world_size")
    if others := [name for name in plan.swept if name not in may_differ]:
        raise BadInput(f"advise takes one workload, but {others[0]} is swept; give one value")
    if plan.points[0].rate:
        raise BadInput("advise finds the highest rate, so it cannot take --rate")
    if plan.points[0].is_emulated:
        raise BadInput(
            "advise also runs the model in each worker, which emulated workers cannot do; give "
            "--think spin or --think sleep, or plan for them with `tune`"
        )
    wait_ms = max(point.fixed_wait_ms for point in plan.points) or USUAL_WAIT_MS
    plain = {
        replace(point, transport="rpc", cuda_graphs=False, overlap=False, max_wait_ms=wait_ms)
        for point in plan.points
    }
    return sorted(plain, key=lambda point: -point.observers)


def alternatives(
    plan: Plan, direct: str, on_cuda: bool, default: str = "rpc"
) -> tuple[Plan, list[list[int]]]:
    """The plan to measure, and the indexes of each workload's points, with its baseline first.

    `direct` is the fastest transport that the hosts have, and `default` the one that `run` takes.
    """
    points: list[Point] = []
    tables = []
    for workload in workloads_of(plan):
        own = _alternatives_to(replace(workload, transport=default), plan.options, direct, on_cuda)
        if workload.train_batch:
            server = replace(workload, transport=direct, max_wait_ms="auto")
            own += [*_other_training(own[0], plan.options), *_other_training(server, plan.options)]
        tables.append(list(range(len(points), len(points) + len(own))))
        points += own
    swept = tuple(
        name
        for name, setting in SETTINGS.items()
        if setting.sweeps and name != "world_size" and len({getattr(p, name) for p in points}) > 1
    )
    return checked(replace(plan, points=tuple(points), swept=swept)), tables


def _alternatives_to(base: Point, options: Options, direct: str, on_cuda: bool) -> list[Point]:
    local, server = replace(base, transport="local"), replace(base, transport=direct)
    at_once = replace(server, max_wait_ms=0.0)
    points = [local]
    # A worker blocks, and huge states may pass a limit, so not every workload has these.
    games = {"in_flight": max(_MANY_GAMES, base.in_flight * 4)}
    has_games = changes.is_valid(at_once, games, options)
    if has_games:
        points.append(changes.apply(local, games))
    one_process = {"observers": 1, "in_flight": base.observers * base.in_flight}
    alone = replace(local, agents=1, device="cuda" if on_cuda else "cpu")
    can_vectorise = changes.is_valid(alone, one_process, options)
    vectorised = [changes.apply(alone, one_process)] if can_vectorise else []
    points += [*vectorised, base, replace(base, max_wait_ms=0.0), server, at_once]
    points.append(replace(server, max_wait_ms="auto"))
    if base.supply() > base.states_per_request:
        points.append(replace(server, overlap=True))
    if has_games:
        points.append(changes.apply(at_once, games))
    if on_cuda:
        with_gpu = [p for p in points if p.transport == direct or p in vectorised]
        points += [replace(p, cuda_graphs=True) for p in with_gpu]
    return list(dict.fromkeys(points))


def _other_training(point: Point, options: Options) -> list[Point]:
    """With and without taking turns, and with half of the workers."""
    wanted = [changes.other_queue(point), {"observers": point.observers // 2}]
    return [changes.apply(point, each) for each in wanted if changes.is_valid(point, each, options)]
