"""A recorded loop: which iteration each event is in."""

from collections import Counter

import numpy as np

from bench.analysis.intervals import Intervals
from bench.analysis.read.recordings import ON_DEVICE, Event
from bench.store import tables

NAMED = (tables.MARK, tables.SPAN, tables.IDLE_SPAN, tables.DEVICE_SPAN)


def number(events: list[Event], skip: int) -> list[tuple[str | None, bool]]:
    """Each event's iteration, and whether `skip` keeps it.

    An event that names none is in the one last named. If none ever is, `skip` leaves out the
    first events of each name.
    """
    current: str | None = None
    places: dict[str | None, int] = {}
    iterations = []
    for event in events:
        own = str(event.args["iteration"]) if "iteration" in event.args else None
        if own is not None:
            places.setdefault(own, len(places))
            current = current if event.kind in ON_DEVICE else own  # a device runs behind its host
        iterations.append(own or current)
    if places:
        return [(each, places.get(each, -1) >= skip or not skip) for each in iterations]
    seen: Counter[tuple[int, str]] = Counter()
    kept: list[tuple[str | None, bool]] = []
    for event in events:
        name = event.kind, event.name if event.kind in NAMED else ""
        seen[name] += 1
        kept.append((None, seen[name] > skip))
    return kept


def intervals_of(events: list[Event]) -> Intervals:
    return Intervals(*np.array([(e.start, e.end) for e in events]).reshape(-1, 2).T)


def title_of(event: Event) -> str:
    return f"{event.name} [{event.args['device']}]" if event.kind in ON_DEVICE else event.name
