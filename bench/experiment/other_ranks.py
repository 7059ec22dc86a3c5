"""What torchrun's ranks other than 0 do for a command that measures."""

import contextlib
from pathlib import Path

from bench.errors import BadInput
from bench.experiment.launch import Flags
from bench.experiment.resume import open_to_resume
from bench.host import process
from bench.plan.config import read_config
from bench.plan.settings import SETTINGS, Options

# For a rank whose host lacks the file that may name --timeout_s. torchrun waits as long for a node.
_UNKNOWN_TIMEOUT_S = 600.0


def command_of_rank(flags: Flags, resumed: str | None = None) -> list[str]:
    """Starts a new interpreter, since no fork of a script that has touched CUDA can use a GPU."""
    main = "bench.processes.fork_server.rank:main"
    return process.interpreter_command(main, _timeout_of(flags, resumed))


def _timeout_of(flags: Flags, resumed: str | None) -> float:
    """How long to wait for rank 0, which cannot tell us before it is there.

    Bad input is ignored here, since rank 0 reports it.
    """
    with contextlib.suppress(BadInput):
        if "timeout_s" in flags:
            return float(SETTINGS["timeout_s"].read(flags["timeout_s"]))
        if resumed is not None:
            return open_to_resume(Path(resumed), flags).plan.options.timeout_s
        if "config" not in flags:
            return Options.timeout_s
        in_file = read_config(SETTINGS["config"].read(flags["config"])).values
        return float(in_file.get("timeout_s", [Options.timeout_s])[0])
    return _UNKNOWN_TIMEOUT_S
