"""The entry point. It imports next to nothing, so that it is ready for Ctrl-C at once."""

import contextlib
import signal
import sys

from bench.errors import Interrupted
from bench.host.process import ending_signals, noting_signals
from bench.host.streams import DiscardOnErrorStream, say_on_stderr


def main(argv: list[str] | None = None) -> int:
    with contextlib.redirect_stderr(DiscardOnErrorStream(sys.stderr)):
        try:
            # As an exception, each of them lets a file that is half written be removed.
            for signum in ending_signals():
                signal.signal(signum, signal.default_int_handler)
            # A library that is interrupted as it loads may call that an error of its own.
            with noting_signals() as signals:
                from bench.cli.dispatch import dispatch
            if signals:
                raise KeyboardInterrupt
            return dispatch(sys.argv[1:] if argv is None else argv)
        except KeyboardInterrupt as interrupt:
            say_on_stderr("; ".join(["error: interrupted", *getattr(interrupt, "__notes__", ())]))
            return Interrupted.exit_code
