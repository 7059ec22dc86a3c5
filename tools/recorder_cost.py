"""What a call of the recorder costs, beside a plain function that appends to a deque.

python tools/recorder_cost.py CHECKOUT compares each call with that checkout's, in turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import timeit
from collections import deque
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter_ns

from tabulate import tabulate

from bench import timeline

CALLS, BURSTS, TURNS = 20_000, 10, 9
STATEMENTS = {
    "mark": "mark('a')",
    "span": "with span('a'): pass",
    "span with an argument": "with span('a', iteration=7): pass",
    "request": "with request(7): pass",
    "received": "received(7)",
    "batch of 8": "with batch(keys): pass",
}
_events: deque[tuple[int, int]] = deque(maxlen=1_000_000)


def plain(event: int) -> None:
    _events.append((perf_counter_ns(), event))


def _cost_ns(statement: str, collects: bool) -> float:
    names = vars(timeline) | {"plain": plain, "keys": list(range(8))}
    setup = "import gc; gc.enable()" if collects else "pass"  # timeit turns the collector off
    return timeit.timeit(statement, setup, globals=names, number=CALLS) / CALLS * 1e9


def measure_recorder(
    rounds: int, bursts: int = BURSTS, collects: bool = True
) -> dict[str, list[float]]:
    cost_ns = partial(_cost_ns, collects=collects)
    samples: dict[str, list[float]] = {}
    for _ in range(rounds * bursts):
        costs = {f"{name} before start": cost_ns(STATEMENTS[name]) for name in ("mark", "span")}
        with tempfile.TemporaryDirectory() as folder:
            timeline.start("cost", folder=folder)
            for _ in range(2):  # the first time, the buffer is still growing
                costs["plain append"] = cost_ns("plain(1)")
                _events.clear()
                costs["mark"] = cost_ns(STATEMENTS["mark"])
                costs["writing it, later"] = timeit.timeit(timeline.flush, number=1) / CALLS * 1e9
            for name in list(STATEMENTS)[1:]:
                costs[name] = cost_ns(STATEMENTS[name])
                timeline.flush()
            timeline.stop()
        for name, cost in costs.items():
            samples.setdefault(name, []).append(cost)
    return samples


def _measure_in(checkout: Path, collects: bool) -> dict[str, float]:
    code = (
        f"import json, recorder_cost as r; print(json.dumps(r.measure_recorder(1, 3, {collects})))"
    )
    path = os.pathsep.join([str(checkout.resolve()), str(Path(__file__).parent)])
    output = subprocess.check_output(
        [sys.executable, "-P", "-c", code],
        env=os.environ | {"PYTHONPATH": path},
    )
    return {name: median(costs) for name, costs in json.loads(output).items()}


def compare_with(other: Path, collects: bool) -> None:
    here = Path(__file__).resolve().parents[1]
    turns = [(_measure_in(here, collects), _measure_in(other, collects)) for _ in range(TURNS)]
    rows = [
        [
            name,
            median(ours[name] for ours, _ in turns),
            median(theirs[name] for _, theirs in turns),
            median(ours[name] / theirs[name] for ours, theirs in turns),
        ]
        for name in turns[0][0]
    ]
    headers = ["call", "here, ns", f"{other}, ns", "ratio"]
    print(tabulate(rows, headers, floatfmt=("", ".0f", ".0f", ".2f")))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--no_gc", action="store_true", help="turn Python's collector off")
    args = parser.parse_args()
    compare_with(args.checkout, not args.no_gc)
