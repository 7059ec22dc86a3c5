"""Does `tune` find the best setting? Set its winner against that of an exhaustive grid.

    python tools/tuning.py [NAME ...] [--keep DIR] [--only_grids]

Each grid is measured once with short points, and its best few again with longer ones. `tune` runs
as users start it. Then both winners are measured afresh, in turns. `--keep` holds the grids for a
later call. Run it on a quiet machine. Exits 1 if `tune` reaches under 95% of the grids' rates on
average, under 90% of one, or takes over two minutes.
"""

import argparse
import contextlib
import io
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from bench.analysis.load import load_report
from bench.analysis.report import SweepReport
from bench.analysis.result import PointResult
from bench.analysis.units import duration, number
from bench.analysis.verdicts.ranking import Budget
from bench.cli import flags
from bench.experiment import run
from bench.experiment.session import Session
from bench.plan.settings import Point
from bench.plan.sweep import describe
from bench.processes.supervisor.supervisor import Supervisor

ON_AVERAGE, AT_LEAST, LONGEST_S = 0.95, 0.9, 120
_FINALISTS, _FRESH_REPEATS = 4, 5
_SHOWN = ("transport", "max_batch", "max_wait_ms", "overlap", "in_flight", "rate")
CURVES = {
    "step.yaml": "{1: 3500, 32: 3800, 33: 6200, 64: 7500}",
    "line.yaml": "{1: 2031.2, 1024: 149138.6}",  # ResNet-50 on a V100, from arXiv 1912.06322
    "small.yaml": "{1: 300, 64: 900}",
}
_TINY = "--model noop --state_size 8"
_WORKER = Path(__file__).with_name("emulation.py")


@dataclass(frozen=True)
class Workload:
    flags: str
    grid: str  # over `shm`, and with and without overlap
    p95_ms: float | None = None


WORKLOADS = {
    "stepped": Workload(
        f"{_TINY} --device sim:step.yaml --observers 3 --in_flight 13",
        "--max_batch 10,13,20,26,32,39 --max_wait_ms 0,0.5,1,3,10",
    ),
    "open_loop": Workload(
        f"{_TINY} --device sim:line.yaml --observers 2 --rate 2000,3000,4000,5000,6000",
        "--max_batch 32,128 --max_wait_ms 0,1,4",
        p95_ms=12,
    ),
    "uneven": Workload(
        f"--model noop --state_size 16 --device sim:line.yaml --observers 6 "
        f"--worker {_WORKER}:uneven_worker",
        "--max_batch 1,2,3,4,5,6 --max_wait_ms 0,0.5,1,3,10",
    ),
    "cpu_model": Workload(
        "--model mlp --state_size 365 --width 512 --nlayers 3 --observers 2 --in_flight 16 "
        "--think_ms 0.05",
        "--max_batch 4,8,12,16,24,32 --max_wait_ms 0,0.2,1,3,10",
    ),
    "fleet": Workload(
        f"{_TINY} --device sim:small.yaml --think parallel --think_ms 10 --observers 2 "
        "--in_flight 32,128,256,512,1024",
        "--max_batch 64,2048 --max_wait_ms 0,0.5,2",
        p95_ms=5,
    ),
}


def begin(supervisor: Supervisor, words: str, folder: Path) -> Session:
    settings = flags.parse(words.split())[1].settings
    return run.begin(supervisor, settings | {"run_dir": str(folder)})


def measure_grid(supervisor: Supervisor, workload: Workload, folder: Path) -> list[PointResult]:
    if not folder.exists():
        short = "--transport shm --overlap False,True --duration_s 0.4 --warmup_s 0.1"
        run.script(begin(supervisor, f"{workload.flags} {workload.grid} {short}", folder))
    report = load_report(folder, trace_requests=0)
    assert isinstance(report, SweepReport) and report.complete, f"remove {folder}"
    return report.results


def run_tune(workload: Workload, folder: Path) -> tuple[Point, int, float]:
    """Its winner, its number of trials, and the seconds that the whole command took."""
    budget = ["--p95_ms", str(workload.p95_ms)] if workload.p95_ms else []
    words = ["tune", *workload.flags.split(), *budget, "--run_dir", str(folder), "--json"]
    start_s = time.monotonic()
    done = subprocess.run([sys.executable, "-m", "bench", *words], capture_output=True, text=True)
    assert done.returncode in (0, 3), done.stderr
    tuned = json.loads(done.stdout)["tune"]
    return Point(**tuned["best"]), tuned["trials"], time.monotonic() - start_s


def in_turns(session: Session, points: list[Point], repeats: int) -> list[PointResult]:
    indexes = []
    for point in points:
        indexes.append(len(session.run.plan.points))
        session.add(replace(point, duration_s=1.5, warmup_s=0.3))
    for _ in range(repeats):
        results = [session.measure_again(index, "") for index in indexes]
    return results


def try_workload(
    supervisor: Supervisor, workload: Workload, grid: list[PointResult], folder: Path
) -> tuple[float, float, str]:
    """The share of the grid's rate that `tune` reaches, the seconds it took, and a line."""
    budget = Budget(workload.p95_ms)
    ours, trials, seconds = run_tune(workload, folder / "tune")
    session = begin(supervisor, workload.flags, folder / "fresh")
    finalists = [each.settings for each in sorted(grid, key=budget.rank)[-_FINALISTS:]]
    theirs = max(in_turns(session, finalists, 1), key=budget.rank).settings
    tuned, best = in_turns(session, [ours, theirs], _FRESH_REPEATS)
    share = tuned.states_per_s / best.states_per_s if budget.seems_kept(tuned) else 0
    lines = [
        f"  {who}: {number(result.states_per_s)} states/s, p95 "
        f"{duration(result.observer_latency.p95)}, {describe(result.settings, _SHOWN)}"
        for who, result in (("tune", tuned), ("grid", best))
    ]
    title = f"{share:.3f} of the best of {len(grid)} points, in {trials} trials and {seconds:.0f} s"
    return share, seconds, "\n".join([title, *lines])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(WORKLOADS)}; all by default")
    parser.add_argument("--keep", type=Path, help="a folder for the grids")
    parser.add_argument("--only_grids", action="store_true")
    args, shares, times_s = parser.parse_args(), [], []
    if unknown := set(args.names) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}")
    with tempfile.TemporaryDirectory() as scratch, Supervisor() as supervisor:
        kept = (args.keep or Path(scratch)).absolute()
        kept.mkdir(exist_ok=True)
        for name, costs in CURVES.items():
            (kept / name).write_text(f"name: {name}\nforward_us: {costs}\n")
        for name in args.names or WORKLOADS:
            workload = WORKLOADS[name]
            workload = replace(workload, flags=workload.flags.replace("sim:", f"sim:{kept}/"))
            with contextlib.redirect_stderr(io.StringIO()):
                grid = measure_grid(supervisor, workload, kept / f"{name}-grid")
                if args.only_grids:
                    continue
                folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=kept))
                share, seconds, text = try_workload(supervisor, workload, grid, folder)
            print(f"{name}: {text}", flush=True)
            shares.append(share)
            times_s.append(seconds)
    if not shares:
        return 0
    print(f"on average {fmean(shares):.3f}, at least {min(shares):.3f}")
    return int(fmean(shares) < ON_AVERAGE or min(shares) < AT_LEAST or max(times_s) > LONGEST_S)


if __name__ == "__main__":
    sys.exit(main())
