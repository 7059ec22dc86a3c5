"""What a keeper finds on its host, and whether a plan can run there."""

import contextlib
import importlib
import os
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

from bench.errors import BadInput
from bench.host import process
from bench.plan import limits
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.processes import network

# The busiest process's files for each peer, with some to spare.
_FILES_ON_SHM_WIRE, _FILES_ON_TCP_WIRE, _FILES_OF_ITS_OWN = 44, 6, 40


@dataclass(frozen=True)
class Host:
    name: str
    place: str
    platform: str
    problem: str | None
    torch: str
    cuda: str | None
    gpus: int
    file_limit: int
    missing: list[str]


def preload() -> str | None:
    """Import all that members need, without touching CUDA. Returns why they cannot run."""
    try:
        from torch.distributed import rpc

        if not (rpc.is_available() and hasattr(rpc, "TensorPipeAgent")):
            return "its torch was built without RPC; install a Linux build from pytorch.org"
        importlib.import_module("bench.processes.member.main")
        network.interfaces()
    except Exception as error:
        return f"torch and its RPC cannot be imported: {error}"
    return None


def describe_host(
    files: list[str], cwd: str | None, problem: str | None, beat: Callable[[], None]
) -> Host:
    if cwd:
        with contextlib.suppress(OSError):
            os.chdir(cwd)
    version, cuda, gpus = "", None, 0
    if not problem:
        import torch

        version, cuda = str(torch.__version__), torch.version.cuda
        if torch.backends.cuda.is_built():
            gpus = _in_child(torch.cuda.device_count, beat)
    missing = [file for file in files if not os.path.isfile(file)]
    name, place, limit = socket.gethostname(), network.place(), process.raise_file_limit()
    return Host(name, place, sys.platform, problem, version, cuda, gpus, limit, missing)


def _in_child(count: Callable[[], int], beat: Callable[[], None]) -> int:
    """Even counting GPUs can spoil CUDA for every later fork."""
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(min(count(), 255))
        finally:
            os._exit(0)
    return max(process.wait_for(pid, beat) or 0, 0)


def file_of(reference: str | None) -> str | None:
    source = (reference or "").rpartition(":")[0]
    return source if source.endswith(".py") else None


def choose_wire(plan: Plan, hosts: list[Host]) -> str:
    """What `rpc` means: one wire for the whole sweep, so that its rows can be compared."""
    largest = max(point.world_size for point in plan.points)
    used = hosts[:largest]
    fits = all(_files(largest, "rpc_shm") <= host.file_limit for host in used)
    together = len({host.place for host in used}) == 1 and used[0].platform == "linux"
    return "rpc_shm" if together and fits and largest <= limits.RPC_SHM_PROCESSES else "rpc_tcp"


def check_point(point: Point, hosts: list[Host]) -> None:
    """`hosts` has one entry for each rank, or one for all."""
    ranks = point.ranks
    where = {name: hosts[rank % len(hosts)] for name, rank in ranks.items()}
    for name, host in where.items():
        needed = _files(len(ranks), point.transport)
        if needed > host.file_limit:
            raise BadInput(
                f"{len(ranks)} processes need about {needed} open files, but host {host.name} "
                f"allows {host.file_limit}; raise `ulimit -Hn`"
            )
        if point.transport in ("tcp", "shm", "rpc_shm") and host.platform != "linux":
            raise BadInput(f"--transport {point.transport} needs Linux; use rpc_tcp")
        if point.transport in ("shm", "rpc_shm") and host.place != hosts[0].place:
            raise BadInput(
                f"--transport {point.transport} needs one host, but {name} is on another "
                f"({host.name}); use {point.transport.replace('shm', 'tcp')}"
            )
    for index, name in enumerate(point.agent_names or point.observer_names):
        check_model_host(point, index, where[name])
    for name in point.observer_names:
        _check_file(point.worker, where[name])


def check_model_host(point: Point, index: int, host: Host) -> None:
    _check_file(point.model, host)
    device = point.device_of(index)
    if device.startswith("cuda") and int(device[5:] or 0) >= host.gpus:
        build = "" if host.cuda else f"; its torch {host.torch} is built without CUDA"
        found = f"{host.gpus} GPU(s)" if host.gpus else "no GPU"
        raise BadInput(f"--device {device}: host {host.name} has {found}{build}")
    if device == "auto" and point.cuda_graphs and not host.gpus:
        raise BadInput(f"--cuda_graphs True needs CUDA, but host {host.name} has no GPU")


def _check_file(reference: str | None, host: Host) -> None:
    if file_of(reference) in host.missing:
        raise BadInput(f"host {host.name} has no file {file_of(reference)}")


def _files(processes: int, transport: str) -> int:
    each = _FILES_ON_SHM_WIRE if transport == "rpc_shm" else _FILES_ON_TCP_WIRE
    return processes * each + _FILES_OF_ITS_OWN
