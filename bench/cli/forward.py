"""`forward`: time the model alone across batch sizes."""

import argparse

from bench.cli.command import AddFlag, Command, typed
from bench.cli.console import conclude
from bench.experiment.forward import FORWARD_USES, time_model
from bench.plan import values
from bench.plan.settings import SETTINGS

_SHOWN = (*FORWARD_USES, "config", "run_dir", "output_file_path")


def _add_flags(add: AddFlag, add_form: AddFlag) -> None:
    sizes = "1,4,16,64,256,1024"
    text = f"the sizes to time (default: {sizes})"
    add("--batch_sizes", type=typed(values.sizes), default=sizes, metavar="N,N", help=text)


def _act(args: argparse.Namespace) -> int:
    return conclude(time_model(args.settings, args.batch_sizes), args.json)


COMMAND = Command(
    name="forward",
    summary="time the model alone across batch sizes: is batching worth anything?",
    examples=["forward --model tower --state_size 17-9-9 --width 64 --observers 16"],
    act=_act,
    add_flags=_add_flags,
    common=("model", "state_size", "device", "precision", "compile", "observers", "config"),
    unused=tuple(name for name in SETTINGS if name not in _SHOWN),
)
