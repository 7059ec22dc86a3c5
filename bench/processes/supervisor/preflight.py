"""Whether a plan can run on the hosts that are there, checked before anything is measured."""

from collections.abc import Iterable
from dataclasses import replace

from bench.errors import BadInput
from bench.plan import limits, rules
from bench.plan.settings import Point
from bench.plan.sweep import Plan
from bench.plan.values import file_of
from bench.processes.messages import Host
from bench.processes.torchrun import World
from bench.store.headers import Wire

# The busiest process's files for each peer, with some to spare.
_FILES_ON_SHM_WIRE, _FILES_ON_TCP_WIRE, _FILES_OF_ITS_OWN = 44, 6, 40


def files_of(points: Iterable[Point]) -> list[str]:
    """The users' files that hosts should look for."""
    names = {
        name for point in points for name in (point.model, point.worker, point.env, point.example)
    }
    return sorted({file for name in names if (file := file_of(name))})


def choose_wire(plan: Plan, hosts: list[Host]) -> Wire:
    """What `rpc` means: one wire for the whole sweep, so that its rows can be compared."""
    largest = max(point.world_size for point in plan.points)
    used = hosts[:largest]
    fits = all(_files(largest, "rpc_shm") <= host.file_limit for host in used)
    together = len({host.host_id for host in used}) == 1 and used[0].platform == "linux"
    return "rpc_shm" if together and fits and largest <= limits.RPC_SHM_PROCESSES else "rpc_tcp"


def direct_transport(point: Point, hosts: list[Host]) -> str:
    """The fastest that these hosts can use."""
    used = hosts[: point.world_size]
    if any(host.platform != "linux" for host in used):
        return "rpc"
    return "shm" if len({host.host_id for host in used}) == 1 else "tcp"


def on_cuda(point: Point, hosts: list[Host]) -> bool:
    return all(
        point.device_of(k).startswith(("cuda", "auto")) and hosts[(1 + k) % len(hosts)].gpus
        for k in range(point.agents)
    )


def resolve_transport(point: Point, wire: Wire) -> str:
    return wire if point.transport == "rpc" else point.transport


def check_point(point: Point, wire: Wire, hosts: list[Host], world: World | None) -> None:
    """`hosts` has one entry for each rank, or one for all."""
    if world and point.world_size > world.size:
        raise BadInput(
            f"world_size {point.world_size} needs more ranks than torchrun's {world.size}; "
            "raise --nproc-per-node"
        )
    point = replace(point, transport=resolve_transport(point, wire))
    ranks = point.ranks
    where = {name: hosts[rank % len(hosts)] for name, rank in ranks.items()}
    for name, host in where.items():
        if host.rpc_problem and point.transport.startswith("rpc"):
            other = direct_transport(point, hosts)
            remedy = "run it on Linux" if other == "rpc" else f"use --transport {other}"
            raise BadInput(f"host {host.name}: {host.rpc_problem}; {remedy}")
        needed = _files(len(ranks), point.transport)
        if needed > host.file_limit:
            raise BadInput(
                f"{len(ranks)} processes need about {needed} open files, but host {host.name} "
                f"allows {host.file_limit}; raise `ulimit -Hn`"
            )
        if point.target and host.platform != "linux":
            raise BadInput("--target needs Linux")
        if point.transport in ("tcp", "shm", "rpc_shm") and host.platform != "linux":
            raise BadInput(f"--transport {point.transport} needs Linux; use rpc_tcp")
        if point.transport in ("shm", "rpc_shm") and host.host_id != hosts[0].host_id:
            raise BadInput(
                f"--transport {point.transport} needs one host, but {name} is on another "
                f"({host.name}); use {point.transport.replace('shm', 'tcp')}"
            )
    for index, name in enumerate(point.model_runners):
        check_model_host(point, index, where[name])
    if point.target:  # its first observer loads the model, to check the answers
        check_model_host(point, 0, where[point.observer_names[0]])
    for name in point.observer_names:
        _check_file(point.worker, where[name])
        _check_file(point.env, where[name])
    if point.train_batch:
        _check_learner(point, where)


def _check_learner(point: Point, where: dict[str, Host]) -> None:
    if any(host.platform != "linux" for host in where.values()):
        raise BadInput("--train_batch needs Linux")
    if point.trains_for_real:
        _check_file(point.model, where["learner"])
        _check_file(point.env, where["learner"])
        flag = "--train_device" if point.train_device else "--device"
        _check_gpu(flag, point.learner_device, where["learner"])


def _check_gpu(flag: str, device: str, host: Host) -> None:
    if device.startswith("cuda") and int(device[5:] or 0) >= host.gpus:
        build = "" if host.cuda else f"; its torch {host.torch} is built without CUDA"
        found = f"{host.gpus} GPU(s)" if host.gpus else "no GPU"
        raise BadInput(f"{flag} {device}: host {host.name} has {found}{build}")


def check_model_host(point: Point, index: int, host: Host) -> None:
    for reference in (point.model, point.env, point.example):
        _check_file(reference, host)
    device = point.device_of(index)
    _check_gpu("--device", device, host)
    if device == "auto" and point.cuda_graphs and not host.gpus:
        raise BadInput(f"--cuda_graphs True needs CUDA, but host {host.name} has no GPU")
    if _needs_toolkit(point, index, host):
        raise rules.lacks_toolkit(f"host {host.name}")


def can_compile(point: Point, hosts: list[Host]) -> bool:
    where = (hosts[point.ranks[name] % len(hosts)] for name in point.model_runners)
    return not any(_needs_toolkit(point, index, host) for index, host in enumerate(where))


def _needs_toolkit(point: Point, index: int, host: Host) -> bool:
    is_on_cuda = bool(host.gpus) and point.device_of(index).startswith(("cuda", "auto"))
    return point.compile == "aot" and is_on_cuda and not host.has_cuda_toolkit


def _check_file(reference: str | None, host: Host) -> None:
    if file_of(reference) in host.missing_files:
        raise BadInput(f"host {host.name} has no file {file_of(reference)}")


def _files(processes: int, transport: str) -> int:
    each = _FILES_ON_SHM_WIRE if transport == "rpc_shm" else _FILES_ON_TCP_WIRE
    return processes * each + _FILES_OF_ITS_OWN
