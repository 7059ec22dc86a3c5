"""What a member does after the fork: join its group, and play its role."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from bench.engine.activity import SetUp
from bench.host import network
from bench.host.clock import SkewedClock
from bench.host.streams import DiscardOnErrorStream
from bench.processes import control, deprecation
from bench.processes.member.user_files import reporting_reads
from bench.processes.messages import (
    AllJoined,
    AnySpec,
    CoordinatorSpec,
    Done,
    FollowerSpec,
    Listening,
    Notice,
    TimerSpec,
)
from bench.processes.watchdog import Watchdog
from bench.roles.agent import Agent
from bench.roles.coordinator import Control, Coordinator
from bench.roles.forward_timer import ForwardTimer
from bench.roles.learner import Learner
from bench.roles.member import Member
from bench.roles.observer import Observer
from bench.store.folder import RunFolder
from bench.wire.handshake import Listener
from bench.workload.worker_threads import watch_threads


def run_member(spec: AnySpec, watchdog: Watchdog, scratch: Path) -> None:
    # What users' code prints must not mix with the results.
    os.dup2(2, 1)
    sys.stdout = sys.stderr = DiscardOnErrorStream(sys.stderr)
    if not spec.uses_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    set_up = SetUp(scratch, lambda text: watchdog.parent.send(Notice(text)))
    if isinstance(spec, TimerSpec):
        _time_forward(spec, watchdog, set_up)
    elif isinstance(spec, CoordinatorSpec):
        _coordinate(spec, watchdog)
    else:
        _follow(spec, watchdog, set_up)


def _follow(spec: FollowerSpec, watchdog: Watchdog, set_up: SetUp) -> None:
    address = network.use_interface(spec.address)
    clock = SkewedClock(spec.rank, spec.clock_skew_s) if spec.clock_skew_s else time.perf_counter_ns
    member: Member
    if spec.role == "observer":
        member = Observer(clock, set_up)
        watch_threads(watchdog.fail_with)
    else:
        member = (Agent if spec.role == "agent" else Learner)(clock, set_up, address)
    if spec.transport.startswith("rpc"):
        from bench.processes.member import rpc_control

        rpc_control.join(spec, member)
    else:
        channel = control.join_coordinator(spec.coordinator, spec.members[1:].index(spec.name))
        watchdog.start_thread(partial(control.answer_calls, channel, member))
    watchdog.activity = member.activity
    if spec.runs_users_code:
        member.work(partial(reporting_reads, watchdog.parent, set_up.scratch))
    else:
        member.work()


def _coordinate(spec: CoordinatorSpec, watchdog: Watchdog) -> None:
    address = network.use_interface(spec.address)
    listener = Listener(network.listen_for_group(address, spec.port))
    met_at = listener.sock.getsockname()
    watchdog.parent.send(Listening(listener.address))
    coordinator = Coordinator(_await_members(spec, listener, watchdog), address)
    watchdog.parent.send(AllJoined())
    watchdog.activity = coordinator.activity
    group = coordinator.measure(spec.job, spec.spare_ranks, met_at)
    RunFolder(Path(spec.folder)).save(spec.point, spec.repeat, group)
    watchdog.parent.send(Done())


def _await_members(spec: CoordinatorSpec, listener: Listener, watchdog: Watchdog) -> Control:
    if not spec.transport.startswith("rpc"):
        plain = control.SocketControl(listener, spec.members[1:])
        watchdog.start_thread(plain.receive_answers)
        return plain
    from bench.processes.member import rpc_control

    over_rpc = rpc_control.lead(spec, listener.sock)
    for text in deprecation.held:
        notice = f"torch says: {text} (--transport shm and tcp need no RPC)"
        watchdog.parent.send(Notice(notice, topic="deprecation"))
    return over_rpc


def _time_forward(spec: TimerSpec, watchdog: Watchdog, set_up: SetUp) -> None:
    timer = ForwardTimer(spec.timeout_s, set_up)
    watchdog.activity = timer.activity
    for timings in timer.measure(spec.job, spec.sizes):
        RunFolder(Path(spec.folder)).save_timings(timings)
    watchdog.parent.send(Done())
