"""The whole life of one of torchrun's ranks other than 0."""

import contextlib
import os
import signal
import socket

from bench.errors import PeerLost
from bench.host import network, process
from bench.host.streams import say_on_stderr
from bench.processes import torchrun
from bench.processes.channel import SILENCE_S, Channel
from bench.processes.fork_server.server import ForkServer
from bench.processes.messages import Exit
from bench.wire.handshake import Address, join


def main(timeout_s: float) -> int:
    """Returns this rank's exit code.

    Only one rank of each node prints a failure and exits with its code. If the others did too,
    torchrun would end that rank before it has printed.
    """
    here = torchrun.world()
    assert here
    torchrun.end_with_torchrun()
    for signum in process.ending_signals():
        signal.signal(signum, signal.SIG_DFL)
    process.set_name(f"fork_server{here.rank}")
    master = network.LOOPBACK if here.on_one_node else os.environ["MASTER_ADDR"]
    last = _serve(here.rank, master, timeout_s)
    if last is None and (here.rank == 1 or here.local_rank == 0):
        say_on_stderr(
            f"error: lost the coordinator's rank 0 on {master}: it died, was stopped or is cut "
            "off. `report` on its run folder gives the finished points."
        )
        return 1
    if last and last.exit_code and here.local_rank == 0:
        say_on_stderr(f"error: {last.message}")
        return last.exit_code
    return 0


def _serve(rank: int, master: str, timeout_s: float) -> Exit | None:
    try:
        port, token = torchrun.look_up(timeout_s + SILENCE_S)
        sock = join(Address((socket.gethostbyname(master), port), token), rank, SILENCE_S).sock
    except (OSError, RuntimeError, PeerLost):
        return None
    with contextlib.closing(sock):
        return ForkServer(Channel(sock), needs_beats=True).serve()
