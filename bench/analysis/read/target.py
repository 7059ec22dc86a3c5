"""The requests of a group that had a target, of which only the observers have stamps."""

from pathlib import Path

import numpy as np

from bench.analysis.read.events import Part, Requests, TargetLog
from bench.errors import Damaged
from bench.plan.settings import Point
from bench.plan.target import Target
from bench.store import tables
from bench.store.archive import Archive
from bench.store.headers import GroupHeader

_COLLECTED_LATE = (
    "The worker did other things before it collected some replies, and a target does not say when "
    "it sent them. Their latency includes that work, and is only an upper bound."
)


def read_target(
    group: Archive[GroupHeader], point: Point, observed: dict[str, Part], path: Path
) -> tuple[Requests, TargetLog, tuple[str, ...]]:
    """The answered requests, the rest, and warnings. `observed` has each observer's stamps."""
    if group.header.target is None:
        raise Damaged(path, "it does not describe its target")
    outcomes = []
    for name, part in observed.items():
        group.require([f"{name}/outcomes"], path)
        own = tables.by_game(group.tables.pop(f"{name}/outcomes"))
        is_known = (own["failure"] >= tables.ANSWERED) & (
            own["failure"] < len(tables.FAILURE_KINDS)
        )
        if not (np.array_equal(own["game"], part["game"]) and is_known.all()):
            raise Damaged(path, f"{name}'s outcomes are not those of its requests")
        part["observer"] = np.full(len(own), list(point.roles).index(name), np.int32)
        part["batch"], part["states"] = np.full(len(own), -1), own["states"].astype(np.int32)
        part["read"], part["replied"] = np.full((2, len(own)), np.nan)
        outcomes.append(own)
    requests, outcome = Requests.join(list(observed.values())), np.concatenate(outcomes)
    is_answered = outcome["failure"] == tables.ANSWERED
    server_ns = outcome["server_ns"][is_answered & (requests.episode >= 0)]
    failed, headers = (
        requests.take(~is_answered),
        [group.header.processes[name] for name in point.roles],
    )
    log = TargetLog(
        protocol=Target.of(str(point.target)).protocol,
        header=group.header.target,
        failed=failed,
        failure_kinds=outcome["failure"][~is_answered],
        first_failure=headers[failed.observer[failed.received.argmin()]].first_failure
        if len(failed)
        else "",
        has_stopped=any(each.gave_up for each in headers),
        server_ns=server_ns[server_ns >= 0],
    )
    is_late = any(len(group.tables.get(f"{name}/resumed", ())) for name in observed)
    return requests.take(is_answered), log, (_COLLECTED_LATE,) * is_late
