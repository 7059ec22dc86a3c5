"""What a call of the recorder costs, beside a plain function that appends to a deque."""

import tempfile
import timeit
from collections import deque
from time import perf_counter_ns

from bench import timeline

CALLS, BURSTS = 20_000, 10
_events: deque[tuple[int, int]] = deque(maxlen=1_000_000)


def plain(event: int) -> None:
    _events.append((perf_counter_ns(), event))


def _cost_ns(statement: str) -> float:
    names = {"plain": plain, "mark": timeline.mark, "span": timeline.span}
    return timeit.timeit(statement, globals=names, number=CALLS) / CALLS * 1e9


def measure_recorder(rounds: int) -> dict[str, list[float]]:
    samples: dict[str, list[float]] = {}
    calls = {"mark": "mark('a')", "span": "with span('a'): pass"}
    for _ in range(rounds * BURSTS):
        costs = {f"{name} before start": _cost_ns(call) for name, call in calls.items()}
        with tempfile.TemporaryDirectory() as folder:
            timeline.start("cost", folder=folder)
            costs["plain append"] = _cost_ns("plain(1)")
            _events.clear()
            for name, call in calls.items():
                costs[name] = _cost_ns(call)
                costs["writing it, later"] = timeit.timeit(timeline.flush, number=1) / CALLS * 1e9
            timeline.stop()
        for name, cost in costs.items():
            samples.setdefault(name, []).append(cost)
    return samples
