"""What a record says about the machine that made it."""

import contextlib
import math
import os
import platform
import socket
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct


def cpu_name() -> str:
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def usable_cores() -> float:
    """The cores that this process may use: its affinity, or its container's quota if lower."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    quota = math.inf
    with contextlib.suppress(OSError, ValueError):
        allowed, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        quota = int(allowed) / int(period)
    return min(cores, quota)


class Machine(Struct, frozen=True):
    host: str
    system: str
    cpu: str
    cores: Annotated[int, Meta(gt=0)] | Annotated[float, Meta(gt=0)]  # a quota may be a fraction


def describe() -> Machine:
    return Machine(
        host=socket.gethostname(),
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        cpu=cpu_name(),
        cores=usable_cores(),
    )
