"""What a fork server imports, and what it finds on its host."""

import contextlib
import functools
import importlib
import os
import socket
import sys
from collections.abc import Callable

from bench.host import network, process
from bench.processes import deprecation
from bench.processes.messages import Host, Inspect


def prepare_environment() -> None:
    """Call before torch is imported."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")
    process.share_the_gpu()
    deprecation.hold_back()


def import_torch() -> str | None:
    """Import all that members need, without touching CUDA. Returns why they cannot run."""
    try:
        importlib.import_module("bench.processes.member.main")
        network.interfaces()
    except Exception as error:
        return f"torch cannot be imported: {error}"
    return None


def import_rpc() -> str | None:
    """Returns why members cannot use torch RPC."""
    try:
        rpc = importlib.import_module("torch.distributed.rpc")
        if not (rpc.is_available() and hasattr(rpc, "TensorPipeAgent")):
            return "its torch has no RPC"
        importlib.import_module("bench.processes.member.rpc_control")
        importlib.import_module("bench.wire.rpc")
    except ModuleNotFoundError:
        return "its torch has no RPC"
    except Exception as error:
        return f"torch's RPC cannot be imported: {error}"
    return None


def inspect_host(
    request: Inspect, torch_problem: str | None, rpc_problem: str | None, beat: Callable[[], None]
) -> Host:
    if request.cwd:
        with contextlib.suppress(OSError):
            os.chdir(request.cwd)
    version, cuda, gpus = "", None, 0
    if not torch_problem:
        import torch

        version, cuda = str(torch.__version__), torch.version.cuda
        if torch.backends.cuda.is_built():
            gpus = _count_gpus(beat)
    return Host(
        name=socket.gethostname(),
        host_id=network.host_id(),
        platform=sys.platform,
        torch_problem=torch_problem,
        rpc_problem=rpc_problem,
        torch=version,
        cuda=cuda,
        gpus=gpus,
        has_cuda_toolkit=bool(gpus) and _finds_toolkit(beat),
        file_limit=process.raise_file_limit(),
        missing_files=[file for file in request.files if not os.path.isfile(file)],
    )


@functools.cache
def _count_gpus(beat: Callable[[], None]) -> int:
    """Once, since a search asks again for each of its trials."""
    return _in_child(_usable_gpus, beat)


@functools.cache
def _finds_toolkit(beat: Callable[[], None]) -> bool:
    from bench.models.compiling import has_cuda_toolkit

    return bool(_in_child(has_cuda_toolkit, beat))


def _usable_gpus() -> int:
    """`device_count` asks NVML, which also sees GPUs whose driver is too old for this torch."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def _in_child(count: Callable[[], int], beat: Callable[[], None]) -> int:
    """Even counting GPUs can spoil CUDA for every later fork."""
    pid = os.fork()
    if pid == 0:
        try:
            os._exit(min(count(), 255))
        finally:
            os._exit(0)
    return max(process.wait_for(pid, beat) or 0, 0)
