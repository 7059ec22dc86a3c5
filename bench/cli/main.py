"""The entry point: parse, hand over to a command, and turn any failure into one message."""

import contextlib
import importlib
import io
import signal
import sys

from bench.cli import flags
from bench.errors import BenchError, Interrupted
from bench.host import process
from bench.processes import torchrun


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    world = torchrun.world()
    if world:
        torchrun.end_with_torchrun()
        if world.rank:
            return _follow(world, argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # When a rank fails, torchrun signals the others; rank 0 still has a report to write.
    with process.noting_signals() if world else contextlib.nullcontext():
        try:
            args = flags.parse(argv)
            return int(importlib.import_module(f"bench.cli.{args.command}").command(args))
        except BenchError as error:
            print(f"error: {error}", file=sys.stderr)
            return error.exit_code
        except KeyboardInterrupt:
            print("error: interrupted", file=sys.stderr)
            return Interrupted.exit_code


def _follow(world: torchrun.World, argv: list[str]) -> int:
    """Only rank 0 prints. It needs the other ranks only for a command that measures."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            args = flags.parse(argv)
    except SystemExit:
        return 0
    except BenchError as error:
        if world.local_rank:
            return 0
        print(f"error: {error}", file=sys.stderr)
        return error.exit_code
    return torchrun.keep(world, args.settings) if args.command in flags.MEASURING else 0
