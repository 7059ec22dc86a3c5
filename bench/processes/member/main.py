"""The life of one member, from the fork to its report."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from bench.engine.activity import SetUp
from bench.host import network, process
from bench.host.clock import SkewedClock
from bench.host.streams import DiscardOnErrorStream
from bench.host.waiting import readable
from bench.processes import deprecation, failure
from bench.processes.channel import Channel
from bench.processes.member import tidying
from bench.processes.member.user_files import reporting_reads
from bench.processes.member.watchdog import Watchdog
from bench.processes.messages import (
    AgentSpec,
    AnySpec,
    CoordinatorSpec,
    Done,
    EndGroup,
    FollowerSpec,
    Joined,
    Notice,
    StoreOpen,
    Tidied,
    TimerSpec,
)
from bench.roles.agent import Agent
from bench.roles.coordinator import Coordinator
from bench.roles.forward_timer import ForwardTimer
from bench.roles.observer import Observer
from bench.store.folder import RunFolder
from bench.workload.worker_threads import watch_threads


def run_member(spec: AnySpec, fork_server: Channel, scratch: Path) -> NoReturn:
    _detach(spec)
    tidying.forget_inherited_handlers()
    watchdog = Watchdog(spec.name, spec.timeout_s, fork_server)
    set_up = SetUp(scratch, lambda text: fork_server.send(Notice(text)))
    try:
        process.set_name(spec.name)  # from here on, whatever fails is reported with its cause
        if isinstance(spec, TimerSpec):
            _time_forward(spec, watchdog, set_up)
            fork_server.send(Done())
        elif isinstance(spec, CoordinatorSpec):
            _coordinate(spec, watchdog, fork_server)
        else:
            _follow(spec, watchdog, set_up, fork_server)
    except BaseException as error:
        watchdog.fail(failure.from_exception(spec.name, error))
    watchdog.activity = lambda: None
    while fork_server.is_open:  # until it ends the group; peers may still be reading from us
        for message in fork_server.read() if readable([fork_server], 60) else []:
            if isinstance(message, EndGroup):
                tidying.run_exit_handlers()
                fork_server.send(Tidied())
    os._exit(1)


def _detach(spec: AnySpec) -> None:
    # With a process group of its own, the fork server can end whatever the user's code starts.
    # A session of its own would be slower: Linux shares the cores between sessions, and RPC's
    # spinning threads cannot yield to a process in another one.
    os.setpgid(0, 0)
    process.end_with_parent(signal.SIGKILL)
    process.sharpen_timers()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
    # What users' code prints must not mix with the results, nor wait in a buffer.
    os.dup2(2, 1)
    sys.stdout = sys.stderr = DiscardOnErrorStream(sys.stderr)
    if not spec.uses_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _follow(spec: FollowerSpec, watchdog: Watchdog, set_up: SetUp, fork_server: Channel) -> None:
    from bench.processes.member import rpc_group  # `forward` must work without RPC

    address = network.use_interface(spec.address)
    clock = SkewedClock(spec.rank, spec.clock_skew_s) if spec.clock_skew_s else time.perf_counter_ns
    member = (
        Agent(clock, set_up, address) if isinstance(spec, AgentSpec) else Observer(clock, set_up)
    )
    if isinstance(member, Observer):
        watch_threads(lambda error: watchdog.fail(failure.from_exception(spec.name, error)))
    rpc_group.join(spec, member)
    watchdog.activity = member.activity
    if spec.runs_users_code:
        member.work(reporting_reads(fork_server, set_up.scratch))
    else:
        member.work()


def _coordinate(spec: CoordinatorSpec, watchdog: Watchdog, fork_server: Channel) -> None:
    from bench.processes.member import rpc_group

    address = network.use_interface(spec.address)
    listener = network.listen_for_group(address, spec.port)
    store = listener.getsockname()
    fork_server.send(StoreOpen(store))
    coordinator = Coordinator(rpc_group.lead(spec, listener), address)
    fork_server.send(Joined())
    watchdog.activity = coordinator.activity
    group = coordinator.measure(spec.job, spec.spare_ranks, store)
    RunFolder(Path(spec.folder)).save(spec.point, spec.repeat, group)
    deprecation.pass_on(fork_server)
    fork_server.send(Done())


def _time_forward(spec: TimerSpec, watchdog: Watchdog, set_up: SetUp) -> None:
    timer = ForwardTimer(spec.timeout_s, set_up)
    watchdog.activity = timer.activity
    for timings in timer.measure(spec.job, spec.sizes):
        RunFolder(Path(spec.folder)).save_timings(timings)
