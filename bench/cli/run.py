"""`run`: measure a point or a sweep, or finish one."""

import argparse
from functools import partial
from pathlib import Path

from bench.cli.command import COMMON, AddFlag, Command
from bench.cli.console import conclude
from bench.experiment import resume, run
from bench.experiment.outcome import conduct


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    add("--resume", metavar="DIR", help="measure what an unfinished run folder lacks")


def _act(args: argparse.Namespace) -> int:
    if args.resume is None:
        outcome = conduct(partial(run.begin, flags=args.settings, always_copy=True), run.script)
    else:
        reopen = partial(resume.begin, path=Path(args.resume), flags=args.settings)
        outcome = conduct(reopen, resume.script, is_new=False)
    return conclude(outcome, args.json)


COMMAND = Command(
    name="run",
    summary="measure a point or a sweep (the default)",
    examples=[
        "--world_size 4,10 --batch True,False",
        "--transport rpc,tcp,shm,local --model net.py:make --repeats 5",
        "--config deep_cfr --device sim:rtx3090",
    ],
    act=_act,
    add_flags=_add_flags,
    common=COMMON,
    defaults={},
)
