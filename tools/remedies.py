"""Is the advice true? Follow the first finding of many set-ups, and measure what that gives.

    python tools/remedies.py [NAME ...] [--repeats 3] [--seconds 0.8]

A remedy must raise the rate by 15%, or lower p95 by 15% at the same rate. It must also reach 0.8
of the best single change of the server. Where nothing is proposed, no such change may gain 30%,
except for one that the finding says to measure. The set-ups named gpu_... run only by name.
Where a learner sets the rate, fewer workers and a shorter queue must keep 0.9 of it, with less lag.
Run it on a quiet machine. Exits 1 if a set-up fails.
"""

import argparse
import contextlib
import io
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from remedy_setups import CURVES, ON_A_GPU, SETUPS

from bench.analysis.findings.evidence import NO_SURE_SETTING
from bench.analysis.result import Changes, PointResult
from bench.cli import flags
from bench.experiment import run
from bench.experiment.session import Session
from bench.plan import changes
from bench.plan.settings import Point
from bench.processes.supervisor.supervisor import Supervisor

HELPS, OF_THE_BEST, SAME_RATE, KEPT = 1.15, 0.8, 0.95, 0.9
# "Nothing would gain much" is wrong past this. It leaves room for the luckiest of several trials.
MUCH = 1.3
_FINALISTS = 2


def single_changes(point: Point) -> Iterator[Changes]:
    if point.device == "cuda":
        yield {"cuda_graphs": True}
    if point.takes_turns:
        yield changes.other_queue(point)
    if point.train_batch:
        yield {"observers": 2 * point.observers}
    if not point.served:
        return
    for ms in (0, 1, 10):
        yield {"max_wait_ms": ms}
    for size in {max(point.supply() // parts, 1) for parts in (1, 2, 4)} - {point.batch_limit()}:
        yield {"max_batch": size}
    yield {"overlap": not point.overlap}
    yield {"batch": not point.batch}
    if point.transport != "shm":
        yield {"transport": "shm"}
        yield {"transport": "tcp"}


def gains(new: PointResult, old: PointResult) -> tuple[float, float]:
    """In the rate, and in p95 if the rate held."""
    rate = new.rate / old.rate
    p95 = old.observer_latency.p95 / new.observer_latency.p95
    return rate, p95 if rate >= SAME_RATE else 0


def try_setup(session: Session, repeats: int) -> tuple[bool, str]:
    point, options = session.run.plan.points[0], session.run.plan.options
    first = session.measure(point)
    finding = first.findings[0]
    rivals = [each for each in single_changes(point) if changes.is_valid(point, each, options)]
    for name, sentence in NO_SURE_SETTING.items():
        if not finding.changes and sentence.strip() in finding.text:
            rivals.remove({name: True})
    trials = [(gains(session.measure(changes.apply(point, each)), first), each) for each in rivals]
    # The best of many single trials is lucky, so the best few are measured again, in turns.
    aim = 1 if first.open_loop and finding.code != "overloaded" else 0
    trials.sort(key=lambda trial: -trial[0][aim])
    finalists = [each for _, each in trials[:_FINALISTS]]
    points = dict.fromkeys(changes.apply(point, each) for each in [{}, finding.changes, *finalists])
    results = {}
    for _ in range(repeats):
        results = {each: session.measure(each) for each in points}

    def gain_of(each: Changes) -> tuple[float, float]:
        return gains(results[changes.apply(point, each)], results[point])

    ours, best = gain_of(finding.changes), max(finalists, key=lambda c: gain_of(c)[aim], default={})
    old, new = (results[changes.apply(point, each)].learner for each in ({}, finding.changes))
    if old and new and finding.code == "learner_bound" and not point.takes_turns:
        has_less_lag = "train_queue" not in finding.changes or new.lag.mean < old.lag.mean
        passes = ours[0] >= KEPT and has_less_lag and gain_of(best)[0] < MUCH
    elif finding.changes:
        helps = ours[0] >= HELPS or ours[1] >= 1 / (2 - HELPS)
        passes = helps and ours[aim] >= OF_THE_BEST * gain_of(best)[aim]
    else:
        passes = gain_of(best)[aim] < MUCH
    ours_text = (
        f"{changes.as_flags(finding.changes)}: {ours[aim]:.2f}" if finding.changes else "nothing"
    )
    best_text = f"{changes.as_flags(best)}: {gain_of(best)[aim]:.2f}" if best else "none"
    return (
        passes,
        f"{finding.code}, {('rate', 'p95')[aim]}; advised {ours_text}; best single {best_text}",
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    known = SETUPS | ON_A_GPU
    parser.add_argument("names", nargs="*", help=f"of {', '.join(known)}, or `gpu` for all gpu_...")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", default="0.8")
    args, failures = parser.parse_args(), 0
    names = list(ON_A_GPU) if args.names == ["gpu"] else args.names or list(SETUPS)
    if unknown := set(names) - set(known):
        parser.error(f"there is no set-up {unknown.pop()}")
    with tempfile.TemporaryDirectory() as folder, Supervisor() as supervisor:
        for name, costs in CURVES.items():
            Path(folder, name).write_text(f"name: {name}\nforward_us: {costs}\n")
        for name in names:
            words = known[name].replace("sim:", f"sim:{folder}/").split()
            given = {
                "duration_s": args.seconds,
                "warmup_s": "0.15",
                "run_dir": f"{folder}/run {name}",
            }
            session = run.begin(supervisor, given | flags.parse(words)[1].settings)
            with contextlib.redirect_stderr(io.StringIO()):
                passes, line = try_setup(session, args.repeats)
            print(f"{'ok    ' if passes else 'FAILED'} {name}: {line}", flush=True)
            failures += not passes
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
