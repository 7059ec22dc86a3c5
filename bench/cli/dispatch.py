"""Parse, hand over to a command, and turn any failure into one message."""

import contextlib
import io
import os
import sys
import traceback

from bench.cli import flags
from bench.errors import BenchError
from bench.experiment import other_ranks
from bench.host import process
from bench.host.streams import say_on_stderr
from bench.processes import torchrun


def dispatch(argv: list[str]) -> int:
    world = torchrun.world()
    if world:
        torchrun.end_with_torchrun()
        if world.rank:
            return _follow(world, argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # When a rank fails, torchrun signals the others; rank 0 still has a report to write.
    with process.noting_signals() if world else contextlib.nullcontext():
        try:
            command, args = flags.parse(argv)
            return command.act(args)
        except BenchError as error:
            say_on_stderr(f"error: {error}")
            return error.exit_code
        except Exception as error:
            say_on_stderr(traceback.format_exc().rstrip())
            say_on_stderr(
                f"error: a bug in actorbench ({type(error).__name__}, above), and no fault of your "
                "input. Whatever was measured is kept in its run folder."
            )
            return BenchError.exit_code


def _follow(world: torchrun.World, argv: list[str]) -> int:
    """Only rank 0 prints. It needs the other ranks only for a command that measures."""
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            command, args = flags.parse(argv)
    except SystemExit:
        return 0
    except BenchError as error:
        if world.local_rank:
            return 0
        say_on_stderr(f"error: {error}")
        return error.exit_code
    if not command.measures:
        return 0
    words = other_ranks.command_of_rank(args.settings, getattr(args, "resume", None))
    os.execv(words[0], words)
