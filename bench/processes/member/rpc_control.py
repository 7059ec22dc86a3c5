"""Form a torch RPC group, and carry control calls over it."""

import socket
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch.distributed import rpc

from bench.errors import PeerLost
from bench.processes.messages import CoordinatorSpec, FollowerSpec, GroupMemberSpec
from bench.roles.member import Member

# The watchdog sets the deadlines, since it can say who is late.
_LONG = timedelta(days=1)
_member: Member


@rpc.functions.async_execution
def _dispatch(method: str, args: tuple[Any, ...]) -> torch.futures.Future[Any]:
    answer: torch.futures.Future[Any] = torch.futures.Future()
    _member.submit(method, args).add_done_callback(lambda done: answer.set_result(done.result()))
    return answer


class RpcControl:
    def call(self, name: str, method: Callable[..., Any], *args: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def deliver(done: torch.futures.Future[Any]) -> None:
            try:
                answer.set_result(done.value())
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                answer.set_exception(
                    PeerLost(f"{name} did not answer `{method.__name__}`: {cause}")
                )

        sent = rpc.rpc_async(name, _dispatch, (method.__name__, args), timeout=0)
        sent.add_done_callback(deliver)
        return answer


def lead(spec: CoordinatorSpec, listener: socket.socket) -> RpcControl:
    """Torch's store listens on every interface unless it is handed a bound socket."""
    host, port = listener.getsockname()
    store = distributed.TCPStore(
        host,
        port,
        world_size=len(spec.members),
        is_master=True,
        timeout=_LONG,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    _init(spec, store)
    return RpcControl()


def join(spec: FollowerSpec, member: Member) -> None:
    global _member
    _member = member  # calls can arrive before `init_rpc` returns
    assert isinstance(spec.coordinator.where, tuple)
    host, port = spec.coordinator.where
    _init(spec, distributed.TCPStore(host, port, len(spec.members), False, _LONG))


def _init(spec: GroupMemberSpec, store: distributed.Store) -> None:
    rank, size = spec.members.index(spec.name), len(spec.members)

    def hand_over(url: str, **ignored: Any) -> Iterator[tuple[distributed.Store, int, int]]:
        yield store, rank, size

    distributed.register_rendezvous_handler("actorbench", hand_over)
    warnings.filterwarnings("ignore", message=".*Backend.*as a ProcessGroup")
    # That wire spins a thread, which control calls alone are not worth.
    has_requests = isinstance(spec, FollowerSpec) and spec.role != "learner"
    has_shm_wire = spec.transport == "rpc_shm" and has_requests
    options = rpc.TensorPipeRpcBackendOptions(
        num_worker_threads=2,
        init_method="actorbench://",
        rpc_timeout=_LONG.total_seconds(),
        _transports=["shm", "uv"] if has_shm_wire else ["uv"],
        _channels=["basic"],
    )
    try:
        rpc.init_rpc(spec.name, rank=rank, world_size=size, rpc_backend_options=options)
    except RuntimeError as error:
        raise PeerLost(f"cannot join the group: {str(error).splitlines()[0]}") from None
