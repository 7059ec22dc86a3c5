"""The steps of `tune`: trials, more runs of the best few, and fresh repeats of the winner."""

from dataclasses import asdict, replace
from functools import partial
from typing import Any

from msgspec import structs

from bench.analysis.result import PointResult
from bench.analysis.sweep import search_of
from bench.analysis.units import duration, number, percent
from bench.analysis.verdicts.ranking import merit
from bench.analysis.verdicts.tuned import Search
from bench.errors import FAILURES_OF_A_SETTING, BadInput, OutOfMemory
from bench.experiment import launch
from bench.experiment.launch import Flags
from bench.experiment.progress import Progress
from bench.experiment.session import Session, check_plan
from bench.experiment.tune import robots
from bench.experiment.tune.chooser import Chooser, RisingLoad
from bench.experiment.tune.predictor import Trial, cost_settings
from bench.plan import rules, search_space
from bench.plan.search_space import NO_SERVER
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.processes.supervisor import preflight
from bench.processes.supervisor.supervisor import Supervisor
from bench.store.folder import PROFILE_PASS, GroupId
from bench.store.headers import SweepDetails, Tuning

# One run may be lucky or unlucky. So the best 3 trials get a second, and the best 2 a third.
_CONTENDERS_BY_RUN = {2: 3, 3: 2}
_CONTENDER_MARGIN = 0.15  # how far below the best's rate, or above the budget, a trial may be
_FAR_BEHIND = 0.6  # of the best's rate; `local` is then measured only once
_NO_DIFFERENCE = 0.02
_MOST_FLEETS = 8  # that are held, if one after another misses the budget
_MOST_CANDIDATES = 3  # that are measured afresh, if one after another misses the budget


def begin(supervisor: Supervisor, flags: Flags, wanted: Tuning) -> Session:
    """`wanted` has the budget, and the number of trials."""
    for_robots = wanted.starved is not None
    plan = launch.plan_for(supervisor, flags, {} if for_robots else search_space.DEFAULTS)
    if for_robots or any(point.control_hz for point in plan.points):
        plan = robots.plan_for_robots(plan, for_robots)
    if len({point.rate is None for point in plan.points}) > 1:
        raise BadInput(
            "tune cannot rank open against closed loops; give every point a rate, or none"
        )
    if any(point.target for point in plan.points):
        plan = _for_a_target(plan)
    plan, curves, hosts = launch.prepare(supervisor, plan)
    if not all(preflight.can_compile(point, hosts) for point in plan.points):
        plan = _without_aot(plan)
    start, listed = plan.points[0], plan.swept
    direct = preflight.direct_transport(max(plan.points, key=lambda p: p.world_size), hosts)
    if "transport" not in plan.named and direct != start.transport and not start.target:
        others = (replace(point, transport=direct) for point in plan.points)
        if for_robots:  # their server will be `serve` or a `bench.Server`, which have no RPC
            plan, start = replace(plan, points=tuple(others)), replace(start, transport=direct)
        else:
            plan, listed = replace(plan, points=(*plan.points, *others)), ("transport", *listed)
    wire = preflight.choose_wire(plan, hosts)
    check_plan(supervisor, plan, wire, hosts)
    free = [
        name for name in search_space.SERVER_SETTINGS if name not in plan.named and start.uses(name)
    ]
    if "cuda_graphs" in free and not any(preflight.on_cuda(p, hosts) for p in plan.points):
        free.remove("cuda_graphs")
    if for_robots:
        free = [name for name in free if name in ("max_batch", "max_wait_ms")]
        free += ["refill"] * ("refill" not in plan.named)
    given = tuple(
        {name: value for name, value in asdict(point).items() if value != getattr(start, name)}
        for point in plan.points
    )
    tuning = structs.replace(
        wanted, given=given, listed=listed, free=tuple(free), direct=None if for_robots else direct
    )
    first, copy = replace(plan, points=(start,), swept=()), launch.named_copy(plan.options, flags)
    details = SweepDetails(wire, tuning=tuning)
    return Session.begin(supervisor, "tune", first, curves, hosts, copy, details)


def _for_a_target(plan: Plan) -> Plan:
    """Only the load is ours to choose. Its lightest value comes first."""
    if "target" in plan.swept:
        raise BadInput("tune searches the load of one target; to compare servers, use `run`")
    if plan.swept or plan.points[0].control_hz:
        return replace(plan, points=tuple(sorted(plan.points, key=lambda point: point.load)))
    name, points = search_space.loads_for_a_target(plan.points[0], plan.named)
    return replace(plan, points=points, swept=(name,) if points[1:] else ())


def _without_aot(plan: Plan) -> Plan:
    """Drop the `aot` points. A plan that has no others is kept, so that its check refuses it."""
    others = tuple(point for point in plan.points if point.compile != "aot")
    if others:
        Progress().warn(f"leaving out a setting: {rules.lacks_toolkit('the GPU host')}")
    return replace(plan, points=others or plan.points)


def script(session: Session) -> None:
    """Each step looks at what the folder holds, so a run that was cut short can go on."""
    tuning, repeats = _tuning(session), session.run.plan.options.repeats
    if tuning.is_finished:
        return
    for_robots = tuning.starved is not None
    afresh = repeats if for_robots else sum(_CONTENDERS_BY_RUN.values()) + 3 * repeats
    session.progress.expect(tuning.trials + afresh)
    if not tuning.finals:
        _make_trials(session, tuning.trials)
    if for_robots:
        _confirm_fleet(session, repeats)
    else:
        if not tuning.finals:
            _repeat_contenders(session)
        _confirm(session, repeats)
    if session.run.plan.options.profile:
        best = replace(_search(session), is_finished=True).best()
        session.measure_group(GroupId(best.point - 1, PROFILE_PASS))
    session.save(extra=_details_with(session, is_finished=True))


def _tuning(session: Session) -> Tuning:
    return session.run.header.extra.tuning or Tuning()


def _details_with(session: Session, **changes: Any) -> SweepDetails:
    tuning = structs.replace(_tuning(session), **changes)
    return structs.replace(session.run.header.extra, tuning=tuning)


def _search(session: Session) -> Search:
    return search_of(session.run, session.results())


def _make_trials(session: Session, most: int) -> None:
    search = _search(session)
    start = search.space.given[0]
    kind = robots.LargestFleet if start.control_hz else RisingLoad if start.target else Chooser
    chooser = kind(search.space, search.budget)
    while len(results := _search(session).trials) < most:
        trials = [Trial(result, session.workloads(result.point - 1)) for result in results]
        point = session.supervisor.while_watching(partial(chooser.next_point, trials))
        if point is None:
            return
        index = session.index_of(point)
        # Only a trial that may run larger batches than those before can show more of the curve.
        alike = [t.point for t in trials if cost_settings(t.point) == cost_settings(point)]
        finds_steps = all(point.batch_limit() > each.batch_limit() for each in alike)
        title = f"trial {index + 1} of at most {most + index - len(trials)}"
        try:
            _measure(session, index, title, finds_steps)
        except FAILURES_OF_A_SETTING as error:
            if not trials:
                raise
            # The setting was our idea, so a model that cannot run with it is no failure.
            session.progress.warn(f"leaving out {session.run.plan.label(index)}: {error}")
            session.leave_out([index])
            chooser.rule_out(point, ran_out_of_memory=isinstance(error, OutOfMemory))


def _repeat_contenders(session: Session) -> None:
    for runs, count in _CONTENDERS_BY_RUN.items():
        contenders = _contenders(_search(session))[:count]
        for result in contenders if _is_a_contest(contenders, runs) else []:
            if result.repeats < runs:
                _measure(session, result.point - 1, f"trial {result.point} again")


def _is_a_contest(contenders: list[PointResult], runs: int) -> bool:
    """Whether the contenders need that many runs. A third is only for those that still differ."""
    merits = [merit(each) for each in contenders]
    return len(merits) > 1 and (runs == 2 or max(merits) - min(merits) > _NO_DIFFERENCE)


def _contenders(search: Search) -> list[PointResult]:
    """The best trial, and those that another run might show to be better."""
    budget, best = search.budget, max(search.trials, key=search.budget.rank)
    most_use = max(budget.use(best), 1) * (1 + _CONTENDER_MARGIN)
    near = [
        each for each in search.trials if budget.is_steady(each) and budget.use(each) <= most_use
    ]
    near.sort(key=merit if budget.seems_kept(best) else budget.rank, reverse=True)
    if budget.seems_kept(best):
        near = [each for each in near if merit(each) >= merit(best) - _CONTENDER_MARGIN]
    return [best, *(each for each in near if each is not best)]


def _confirm(session: Session, repeats: int) -> None:
    """Measure the best trial's setting afresh, in turns with the starting one."""
    search = _search(session)
    if not search.finals:
        start, best = search.space.given[0], max(search.trials, key=search.budget.rank).settings
        already_added = len(_tuning(session).finals)  # by a search that was cut short just here
        _add_finals(session, list(dict.fromkeys([start, best]))[already_added:])
    while True:
        finals = _tuning(session).finals
        for repeat in range(repeats):
            for index in dict.fromkeys((finals[-1], finals[0])):
                if not session.run.folder.has(index, repeat):
                    who = "the starting setting" if index == finals[0] else "the best setting"
                    _measure(session, index, f"{who}, {repeat + 1}/{repeats}")
            _measure_rivals(session, repeat, repeats)
            search = _search(session)
            if not search.budget.may_be_kept(search.finals[-1], repeats) and _safer(search):
                break
        safer = None if search.is_kept(search.finals[-1]) else _safer(search)
        if safer is None:
            for repeat in range(search.finals[0].repeats, repeats):
                session.measure_again(finals[0], f"the starting setting, {repeat + 1}/{repeats}")
            return
        _add_finals(session, [safer])


def _confirm_fleet(session: Session, repeats: int) -> None:
    while True:
        for index in _tuning(session).finals:
            for repeat in range(repeats):
                if not session.run.folder.has(index, repeat):
                    _measure(session, index, f"holding a fleet, {repeat + 1}/{repeats}")
        point = robots.next_to_hold(_search(session))
        if not point or len(_tuning(session).finals) >= _MOST_FLEETS:
            return
        _add_finals(session, [point])


def _measure_rivals(session: Session, repeat: int, repeats: int) -> None:
    """One more repeat of each set-up that the newest final is to be compared with."""
    search = _search(session)
    best = search.finals[-1]
    for name, point in search.space.rivals(best.settings, best.resolved.parameters).items():
        if any(final.settings == point for final in search.finals):
            continue
        known = [i for i in _tuning(session).rivals if session.run.plan.points[i] == point]
        index = known[0] if known else len(session.run.plan.points)
        so_far = search.measured_afresh(point)
        is_far_behind = so_far and name == NO_SERVER and so_far.rate < _FAR_BEHIND * best.rate
        if (
            is_far_behind
            or index in session.run.header.left_out
            or (so_far and so_far.repeats > repeat)
        ):
            continue
        try:
            if not known:
                rivals = (*_tuning(session).rivals, index)
                session.add(point, extra=_details_with(session, rivals=rivals))
            _measure(session, index, f"for comparison, {name}, {repeat + 1}/{repeats}")
        except FAILURES_OF_A_SETTING as error:
            session.progress.warn(f"leaving out the comparison with {name}: {error}")
            if index < len(session.run.plan.points):
                session.leave_out([index])


def _safer(search: Search) -> Point | None:
    """What to measure afresh, now that the last setting has missed the budget there."""
    budget, failed = search.budget, search.finals[-1]
    confirmed = [final.settings for final in search.finals]
    left = [t for t in search.trials if budget.seems_kept(t) and t.settings not in confirmed]
    if not left or len(search.finals) > _MOST_CANDIDATES:
        return None
    # The next trial may have been as lucky as this one was, so it needs as much room.
    its_trial = next(trial for trial in search.trials if trial.settings == failed.settings)
    room = max(budget.use(failed) / max(budget.use(its_trial), 1e-9), 1.05)
    safe = [trial for trial in left if budget.use(trial) * room <= 1]
    return (max(safe, key=budget.rank) if safe else min(left, key=budget.use)).settings


def _add_finals(session: Session, points: list[Point]) -> None:
    for point in points:
        finals = (*_tuning(session).finals, len(session.run.plan.points))
        session.add(point, extra=_details_with(session, finals=finals))


def _measure(session: Session, index: int, title: str, finds_steps: bool = False) -> None:
    result = session.measure_again(index, title, finds_steps)
    if control := result.control:
        growing = ", and the backlog grows" * bool(control.backlog_growth_s)
        worst = percent(control.worst_starved_share)
        session.progress.detail(
            f"{control.robots:,} robots, the worst starved for {worst}{growing}"
        )
        return
    rate, p95 = result.per_repeat.rate.values, result.per_repeat.observer_p95_s.values
    session.progress.detail(f"{number(rate[-1])} {result.rate_unit}, p95 {duration(p95[-1])}")
