"""Do emulated workers load the agent as real ones do? Measure both, and set them side by side.

    python tools/emulation.py [sleepers] [pauses] [fleet] [--repeats 3]

The device is simulated, and takes 1 ms for any batch. It starts 50 processes at a time. Run it on
a quiet machine.
"""

import argparse
import contextlib
import io
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from bench.analysis.result import PointResult
from bench.analysis.units import duration, number
from bench.cli import flags
from bench.experiment import run
from bench.processes.supervisor.supervisor import Supervisor

SHARED = "--model noop --state_size 16 --max_wait_ms 0 --duration_s 3"
TRANSPORTS = ("shm", "tcp")


def uneven_worker(infer: Any, *, rank: int, seed: int) -> None:
    """An episode: a long reset, and then steps of a few milliseconds."""
    rng, state = np.random.default_rng(seed), np.zeros(16, np.float32)
    time.sleep(0.08)
    for _ in range(rng.integers(10, 40)):
        time.sleep(rng.uniform(0.002, 0.01))
        infer(state)


class Bench:
    def __init__(self, supervisor: Supervisor, folder: Path, repeats: int) -> None:
        self.supervisor, self.folder, self.repeats, self.runs = supervisor, folder, repeats, 0
        (folder / "flat.yaml").write_text("name: flat\nforward_us: {1: 1000}\n")

    def in_turns(self, *setups: str) -> list[PointResult]:
        sessions = []
        for setup in setups:
            self.runs += 1
            own = f"--device sim:{self.folder}/flat.yaml --run_dir {self.folder}/{self.runs}"
            settings = flags.parse(f"{SHARED} {own} {setup}".split())[1].settings
            sessions.append(run.begin(self.supervisor, settings))
        with contextlib.redirect_stderr(io.StringIO()):
            for _ in range(self.repeats):
                results = [each.measure(each.run.plan.points[0]) for each in sessions]
        return results


def show_pair(title: str, real: PointResult, emulated: PointResult) -> None:
    rates = real.requests_per_s, emulated.requests_per_s
    p95s = real.observer_latency.p95, emulated.observer_latency.p95
    print(
        f"{title}: {number(rates[1])} against {number(rates[0])} requests/s "
        f"({rates[1] / rates[0]:.2f}); p95 {duration(p95s[1])} against {duration(p95s[0])} "
        f"({p95s[1] / p95s[0]:.2f})",
        flush=True,
    )


def sleepers(bench: Bench) -> None:
    for transport in TRANSPORTS:
        shared = f"--transport {transport} --think_ms 10"
        pair = bench.in_turns(
            f"{shared} --observers 48 --think sleep",
            f"{shared} --observers 4 --in_flight 12 --think parallel",
        )
        show_pair(f"4 x 12 emulated against 48 real sleepers, {transport}", *pair)


def pauses(bench: Bench) -> None:
    worker = f"--worker {__file__}:uneven_worker"
    bench.in_turns(f"--transport shm --observers 2 {worker}")
    source = bench.folder / str(bench.runs)
    for transport in TRANSPORTS:
        pair = bench.in_turns(
            f"--transport {transport} --observers 48 {worker}",
            f"--transport {transport} --observers 4 --in_flight 12 --think_from {source}",
        )
        show_pair(f"4 x 12 drawn from 2 against 48 real workers with pauses, {transport}", *pair)


def fleet(bench: Bench) -> None:
    shared = "--observers 4 --in_flight 2500 --think parallel --think_ms 100"
    for result in bench.in_turns(*(f"{shared} --transport {each}" for each in TRANSPORTS)):
        ideal = 10_000 / (0.1 + sum(result.stages_s.means().values()))
        print(
            f"10,000 games, {result.settings.transport}: {number(result.requests_per_s)} "
            f"requests/s, {result.requests_per_s / ideal:.2f} of 10,000 / (think + latency); p95 "
            f"{duration(result.observer_latency.p95)}; {[each.code for each in result.findings]}",
            flush=True,
        )


CASES: dict[str, Callable[[Bench], None]] = {"sleepers": sleepers, "pauses": pauses, "fleet": fleet}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"of {', '.join(CASES)}; all by default")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.cases) - set(CASES):
        parser.error(f"there is no case {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder, Supervisor() as supervisor:
        bench = Bench(supervisor, Path(folder), args.repeats)
        for name in args.cases or CASES:
            CASES[name](bench)


if __name__ == "__main__":
    main()
