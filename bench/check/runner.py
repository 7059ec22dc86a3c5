"""The list of checks. Each runs in its own process, since a CUDA error spoils all later work."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from bench.host.process import interpreter_command

# Each check's module, which has a function of the same name. It takes the device, and returns a
# line on what it saw, or raises.
CHECKS = {
    "answers": "answers",
    "sampling": "answers",
    "updates": "answers",
    "inductor": "answers",
    "aot": "answers",
    "stamps": "timing",
    "recorder": "timing",
    "nvml": "timing",
    "profiler": "timing",
    "figures": "timing",
}
LIMIT_S = 600


class Outcome(Struct, frozen=True, kw_only=True):
    name: str
    status: Literal["ok", "failed", "skipped"]
    text: str
    seconds: float = 0.0


class Failed(Exception):
    """What actorbench gave differs from what plain torch gives."""


class Skipped(Exception):
    """The check does not apply here, or something that it needs is missing."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def run_in_own_process(name: str, device: str) -> Outcome:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="actorbench-", ignore_cleanup_errors=True) as folder:
        result, output = Path(folder, "outcome.json"), Path(folder, "output.txt")
        with output.open("w") as sink:
            child = subprocess.Popen(
                interpreter_command("bench.check.child:main", name, device, str(result)),
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                cwd=folder,
                # Under torchrun, a check's own runs would wait for the other ranks.
                env={k: v for k, v in os.environ.items() if k != "TORCHELASTIC_RUN_ID"},
                start_new_session=True,
            )
        ending = _wait(child)
        if result.exists():
            outcome = msgspec.json.decode(result.read_bytes(), type=Outcome)
        else:
            last_line = output.read_text(errors="replace").strip().rpartition("\n")[2]
            outcome = Outcome(name=name, status="failed", text=f"{ending}. {last_line}".strip())
    return msgspec.structs.replace(outcome, seconds=time.monotonic() - began)


def _wait(child: subprocess.Popen[bytes]) -> str:
    """Returns how it ended. Whatever it has started, such as a compiler, ends with it."""
    try:
        code = child.wait(LIMIT_S)
    except subprocess.TimeoutExpired:
        return f"its process hung for {LIMIT_S} s"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
    return f"its process ended: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}"
