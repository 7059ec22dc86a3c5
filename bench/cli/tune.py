"""`tune`: find the best setting, within a latency budget if there is one."""

import argparse
from functools import partial

from bench.cli.command import AddFlag, Command, typed
from bench.cli.console import conclude
from bench.experiment.outcome import conduct
from bench.experiment.tune import script as tune
from bench.plan import values
from bench.plan.search_space import DEFAULTS, SERVER_SETTINGS
from bench.store.headers import Tuning

_MOST_TRIALS = 200


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    for name in ("p95", "p99"):
        text = f"the longest that the {name} of the latency may be (default: no limit)"
        add(f"--{name}_ms", type=typed(values.number(0.001, 1e8)), metavar="X", help=text)
    text = "the most settings to try (default: 15)"
    add("--trials", type=typed(values.whole(1, _MOST_TRIALS)), default=15, metavar="N", help=text)


def _act(args: argparse.Namespace) -> int:
    wanted = Tuning(p95_ms=args.p95_ms, p99_ms=args.p99_ms, trials=args.trials)
    return conclude(
        conduct(partial(tune.begin, flags=args.settings, wanted=wanted), tune.script), args.json
    )


COMMAND = Command(
    name="tune",
    summary="find the setting with the most states/s, within a latency budget",
    examples=[
        "tune --model net.py:make --p95_ms 5",
        "tune --think parallel --think_ms 10 --observers 4 --in_flight 16,64,256 --p95_ms 5",
    ],
    act=_act,
    add_flags=_add_flags,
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
        **dict.fromkeys(SERVER_SETTINGS, "searched"),
        "cuda_graphs": "searched on CUDA",
        **DEFAULTS,
    },
)
