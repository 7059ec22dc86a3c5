"""`advise`: measure one workload with and without a server."""

import argparse
from functools import partial

from bench.cli.command import Command
from bench.cli.console import conclude
from bench.experiment import advise
from bench.experiment.outcome import conduct
from bench.plan.alternatives import DEFAULTS


def _act(args: argparse.Namespace) -> int:
    return conclude(conduct(partial(advise.begin, flags=args.settings), advise.script), args.json)


COMMAND = Command(
    name="advise",
    summary="measure with and without a server: should I build one?",
    examples=["advise --model net.py:make --observers 16 --think_ms 0.2"],
    act=_act,
    defaults={"output_file_path": "none", **DEFAULTS},
)
