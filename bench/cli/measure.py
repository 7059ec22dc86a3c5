"""The commands that measure: `run`, `forward`, `advise` and `tune`."""

import argparse
from functools import partial
from pathlib import Path

from bench.cli.command import VERBOSE, AddFlag, Command, conclude, typed
from bench.experiment import advise, forward, resume, run
from bench.experiment.session import run_session
from bench.experiment.tune import script as tune
from bench.plan import alternatives, search_space, values
from bench.plan.settings import SETTINGS
from bench.store.headers import Tuning

_FORWARD_SHOWS = (*forward.FORWARD_USES, "config", "run_dir", "output_file_path")
_MOST_TRIALS = 200


def _add_run_flags(add: AddFlag) -> None:
    add("--resume", metavar="DIR", help="measure what an unfinished run folder lacks")


def _run(args: argparse.Namespace) -> int:
    if args.resume is None:
        outcome = run_session(partial(run.begin, flags=args.settings, always_copy=True), run.script)
    else:
        reopen = partial(resume.begin, path=Path(args.resume), flags=args.settings)
        outcome = run_session(reopen, resume.script, is_new=False)
    return conclude(outcome, args)


RUN = Command(
    name="run",
    summary="measure a point or a sweep (the default)",
    examples=[
        "--world_size 4,10 --batch True,False",
        "--transport rpc,tcp,shm,local --model net.py:make --repeats 5",
        "--config deep_cfr --device sim:rtx3090",
        "--target default,http://localhost:8000/v2/models/policy --model net.py:make",
        "--transport shm --think_ms 0.2 --train_batch 512 --train_queue 0,2",
    ],
    act=_run,
    add_flags=_add_run_flags,
    formats=VERBOSE,
    common=(
        "model",
        "env",
        "worker",
        "observers",
        "think_ms",
        "transport",
        "device",
        "max_batch",
        "max_wait_ms",
        "duration_s",
        "repeats",
        "config",
    ),
    defaults={},
)


def _add_forward_flags(add: AddFlag) -> None:
    sizes = "1,4,16,64,256,1024"
    text = f"the sizes to time (default: {sizes})"
    add("--batch_sizes", type=typed(values.sizes), default=sizes, metavar="N,N", help=text)


FORWARD = Command(
    name="forward",
    summary="time the model alone across batch sizes: is batching worth anything?",
    examples=["forward --model tower --state_size 17-9-9 --width 64 --observers 16"],
    act=lambda args: conclude(forward.time_model(args.settings, args.batch_sizes), args),
    add_flags=_add_forward_flags,
    common=("model", "state_size", "device", "precision", "compile", "observers", "config"),
    unused=tuple(name for name in SETTINGS if name not in _FORWARD_SHOWS),
)


def _advise(args: argparse.Namespace) -> int:
    return conclude(run_session(partial(advise.begin, flags=args.settings), advise.script), args)


ADVISE = Command(
    name="advise",
    summary="measure with and without a server: should I build one?",
    examples=[
        "advise --model net.py:make --observers 2,8,32 --think_ms 0.2",
        "advise --model net.py:make --think_ms 0.2 --train_batch 512",
    ],
    act=_advise,
    common=("model", "env", "worker", "observers", "think_ms", "device", "repeats", "config"),
    unused=("target", "transport", "overlap", "cuda_graphs", "rate", "arrivals"),
    defaults={
        "output_file_path": "none",
        "train_ms": "real training; without train_batch, it is added to each row's time",
        **alternatives.DEFAULTS,
    },
)


def _add_tune_flags(add: AddFlag) -> None:
    for name in ("p95", "p99"):
        text = f"the longest that the {name} of the latency may be (default: no limit)"
        add(f"--{name}_ms", type=typed(values.number(0.001, 1e8)), metavar="X", help=text)
    text = "find the most robots, of which none starves for more than this share of its ticks"
    add("--starved", type=typed(values.share), metavar="X", help=text)
    text = "the most settings to try (default: 15)"
    add("--trials", type=typed(values.whole(1, _MOST_TRIALS)), default=15, metavar="N", help=text)


def _tune(args: argparse.Namespace) -> int:
    wanted = Tuning(
        p95_ms=args.p95_ms, p99_ms=args.p99_ms, starved=args.starved, trials=args.trials
    )
    begin = partial(tune.begin, flags=args.settings, wanted=wanted)
    return conclude(run_session(begin, tune.script), args)


TUNE = Command(
    name="tune",
    summary="find the setting with the most states/s or robots, within a budget",
    examples=[
        "tune --model net.py:make --p95_ms 5",
        "tune --think parallel --think_ms 10 --observers 4 --in_flight 16,64,256 --p95_ms 5",
        "tune --config robots --starved 0.01",
    ],
    act=_tune,
    add_flags=_add_tune_flags,
    common=(
        "model",
        "env",
        "worker",
        "device",
        "observers",
        "in_flight",
        "think_ms",
        "think",
        "think_from",
        "rate",
        "config",
    ),
    defaults={
        "output_file_path": "none",
        "transport": "rpc, and shm or tcp",
        **dict.fromkeys(search_space.SERVER_SETTINGS, "searched"),
        "cuda_graphs": "searched on CUDA",
        **search_space.DEFAULTS,
    },
)
