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
    return min(cores, cgroup_quota())


def cgroup_quota(root: Path = Path("/")) -> float:
    """In cores: the lowest that our control group, or any above it, allows."""
    quota, mount = math.inf, root / "sys/fs/cgroup"
    for folder in _cgroups(root, "cpu"):
        version_2 = [mount / folder / "cpu.max"]
        version_1 = [mount / "cpu" / folder / f"cpu.cfs_{name}_us" for name in ("quota", "period")]
        for files in (version_2, version_1):
            with contextlib.suppress(OSError, ValueError):  # no limit is written "max", or -1
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                if allowed > 0:
                    quota = min(quota, allowed / period)
    return quota


def usable_memory(root: Path = Path("/")) -> int:
    """In bytes: the machine's memory, or its container's limit if lower."""
    most, mount = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), root / "sys/fs/cgroup"
    for folder in _cgroups(root, "memory"):
        version_1 = mount / "memory" / folder / "memory.limit_in_bytes"
        for file in (mount / folder / "memory.max", version_1):
            with contextlib.suppress(OSError, ValueError):  # no limit is written "max"
                most = min(most, int(file.read_text()))
    return most


def _cgroups(root: Path, controller: str) -> set[Path]:
    """Our control group for that controller, and those above it."""
    groups = [""]
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                groups.append(group.lstrip("/"))
    return {each for group in groups for each in (Path(group), *Path(group).parents)}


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
