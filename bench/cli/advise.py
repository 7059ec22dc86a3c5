"""`advise`: measure one workload with and without a server."""

import argparse
from functools import partial

from bench.cli.command import AddFlag, Command, typed
from bench.cli.console import conclude
from bench.experiment import advise
from bench.experiment.outcome import conduct
from bench.plan import values
from bench.plan.alternatives import DEFAULTS


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    text = "training's cost for each state played, when the two take turns (default: 0)"
    add("--train_ms", type=typed(values.number(0, 1e6)), default=0.0, metavar="X", help=text)


def _act(args: argparse.Namespace) -> int:
    begin = partial(advise.begin, flags=args.settings, train_ms=args.train_ms)
    return conclude(conduct(begin, advise.script), args.json)


COMMAND = Command(
    name="advise",
    summary="measure with and without a server: should I build one?",
    examples=["advise --model net.py:make --observers 2,8,32 --think_ms 0.2"],
    act=_act,
    add_flags=_add_flags,
    common=("model", "env", "worker", "observers", "think_ms", "device", "repeats", "config"),
    unused=("transport", "overlap", "cuda_graphs", "rate", "arrivals"),
    defaults={"output_file_path": "none", **DEFAULTS},
)
