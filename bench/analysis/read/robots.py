"""What each reply put into its robot's queue, and for how many ticks that had to last."""

from pathlib import Path

import numpy as np

from bench.analysis.read.agent_log import Correct
from bench.analysis.read.events import Chunks, Events, Part, RobotLog
from bench.errors import Damaged
from bench.plan.settings import Point
from bench.store import tables
from bench.store.archive import Archive
from bench.store.headers import GroupHeader


def read_robots(
    group: Archive[GroupHeader],
    events: Events,
    point: Point,
    correct: dict[str, Correct],
    path: Path,
) -> RobotLog:
    assert point.control_hz
    tick_ns, requests, parts = 1e9 / point.control_hz, events.requests, list[Part]()
    late = np.zeros(len(requests))  # with `local`, it is the model that holds the timers up
    if not point.is_local and len(requests):
        back = np.nan_to_num(requests.received - requests.replied)
        late = requests.sent - requests.due + (back - np.percentile(back, 1)).clip(0)
    for name in point.observer_names:
        group.require([f"{name}/chunks"], path)
        table = tables.by_game(group.tables.pop(f"{name}/chunks"))
        rows = np.flatnonzero(requests.observer == list(point.roles).index(name))
        is_whole = ((table["actions"] > 0) & (table["actions"] <= point.chunk)).all()
        if not (is_whole and np.array_equal(table["game"], requests.game[rows])):
            raise Damaged(path, f"{name}'s chunks are not those of its replies")
        first_tick = correct[name](table["first_tick"])
        is_last = np.diff(table["game"], append=-1) != 0
        ends = np.where(is_last, events.window[1] + tick_ns, np.roll(first_tick, -1))
        parts.append(
            {
                "observer": requests.observer[rows],
                "game": requests.game[rows],
                "observed": requests.sent[rows],
                "first_tick": first_tick,
                "actions": table["actions"],
                "ticks": np.rint((ends - first_tick) / tick_ns).clip(0).astype(np.int64),
                "ticks_lost": (first_tick - requests.received[rows] + late[rows]) // tick_ns,
                "late": late[rows],
            }
        )
    return RobotLog(point.robots, tick_ns, Chunks.join(parts))
