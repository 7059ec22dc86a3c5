"""The life of one member, from the fork to its report."""

import os
import signal
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

from bench.host import process
from bench.host.clock import SkewedClock
from bench.plan.curve import Curve
from bench.plan.settings import Point
from bench.processes import failure, network
from bench.processes.channel import Channel
from bench.processes.member import rpc_group
from bench.processes.member.watchdog import Watchdog
from bench.processes.messages import Seat
from bench.roles.agent import Agent
from bench.roles.coordinator import Coordinator
from bench.roles.forward_timer import ForwardTimer
from bench.roles.job import Job
from bench.roles.observer import Observer
from bench.store.folder import RunFolder


def run_member(seat: Seat, keeper: Channel) -> NoReturn:
    _detach(seat)
    watchdog = Watchdog(seat.name, seat.timeout_s, keeper)
    try:
        if seat.task is None:
            _follow(seat, watchdog)
        else:
            lead = _time_forward if "sizes" in seat.task else _coordinate
            lead(seat, seat.task, watchdog, keeper)
            keeper.send("done")
    except BaseException as error:
        watchdog.fail(failure.from_exception(seat.name, error))
    watchdog.activity = lambda: None
    while True:  # until the keeper ends the group; peers may still be reading from us
        time.sleep(60)


def _detach(seat: Seat) -> None:
    # A process group, so that the keeper can end whatever the user's code starts. Not a session:
    # Linux shares the cores between sessions, and a thread that spins cannot yield across them.
    os.setpgid(0, 0)
    process.end_with_parent(signal.SIGKILL)
    process.set_name(seat.name)
    process.sharpen_timers()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(signum, signal.SIG_DFL)
    # What users' code prints must not mix with the results, nor wait in a buffer.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    if not seat.uses_gpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


def _follow(seat: Seat, watchdog: Watchdog) -> None:
    address = network.use_interface(seat.address)
    clock = SkewedClock(seat.rank, seat.clock_skew_s) if seat.clock_skew_s else time.perf_counter_ns
    member = Agent(clock, address) if seat.name.startswith("agent") else Observer(clock)
    rpc_group.join(seat, member)
    watchdog.activity = member.activity
    member.work()


def _coordinate(seat: Seat, task: dict[str, Any], watchdog: Watchdog, keeper: Channel) -> None:
    address = network.use_interface(seat.address)
    listener = network.listen_for_group(address, task["port"])
    store = listener.getsockname()
    keeper.send("store", address=store)
    coordinator = Coordinator(rpc_group.lead(seat, listener), address)
    watchdog.activity = coordinator.activity
    curves = {name: Curve(**curve) for name, curve in task["curves"].items()}
    point = Point(**task["point"])
    job = Job(point, task["transport"], task["model_args"], curves, task["profile"])
    record = coordinator.measure(job)
    record.meta.update(spare_ranks=task["spare_ranks"], store=store)
    RunFolder(Path(task["folder"])).save(task["index"], task["repeat"], record)


def _time_forward(seat: Seat, task: dict[str, Any], watchdog: Watchdog, keeper: Channel) -> None:
    timer = ForwardTimer(seat.timeout_s)
    watchdog.activity = timer.activity
    for record in timer.measure(Point(**task["point"]), task["model_args"], task["sizes"]):
        RunFolder(Path(task["folder"])).save(0, 0, record)
