import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest

from bench.analysis.metrics.summary import summarise
from bench.analysis.read.group import read_group
from bench.engine.activity import SetUp
from bench.plan import limits, user_code
from bench.plan.sweep import make_plan
from bench.processes.control import SocketControl, answer_calls, join_coordinator
from bench.roles.agent import Agent
from bench.roles.coordinator import Coordinator
from bench.roles.job import Job
from bench.roles.observer import Observer
from bench.wire.handshake import Listener


def in_threads(point):
    """The members, behind the control that a run without torch RPC has."""
    members = {name: Observer(time.perf_counter_ns, SetUp(Path())) for name in point.observer_names}
    members["agent"] = Agent(time.perf_counter_ns, SetUp(Path()), "127.0.0.1")
    listener = Listener.on_port("127.0.0.1")
    address = listener.address

    def start(work, *args):
        threading.Thread(target=work, args=args, daemon=True).start()

    def follow(index, member):
        start(member.work)
        answer_calls(join_coordinator(address, index), member)

    for index, member in enumerate(members.values()):
        start(follow, index, member)
    control = SocketControl(listener, list(members))
    start(control.receive_answers)
    return control


@pytest.mark.parametrize("rows_at_once", [1, 5, 10**6])
def test_a_whole_point_in_one_process(rows_at_once, monkeypatch):
    for module in ("member", "coordinator"):
        monkeypatch.setattr(f"bench.roles.{module}.ROWS_AT_ONCE", rows_at_once)
    flags = {"observers": "2", "episodes": "3", "steps": "4", "warmup_s": "0", "device": "cpu"}
    point = make_plan(flags).points[0]
    job = Job(point=point, transport="tcp")
    group = Coordinator(in_threads(point), "127.0.0.1").measure(job, 0, ("127.0.0.1", 0))
    assert summarise(read_group(group, point, Path())).requests == 24


# The second worker is slow to start, and then sends far less than the first.
UNEVEN = """
import contextlib, time, bench
def play(infer, *, rank, seed):
    time.sleep(0.3 * (rank - 2))
    with contextlib.suppress(bench.Stop):
        while True:
            infer([0] * 4)
            time.sleep(0.005 * (rank - 2))
"""
LOADS = {
    "bulk": {"in_flight": "4"},
    "thinking": {"think_ms": "0.01"},
    "open loop": {"rate": "4000", "in_flight": "4"},
    "fleet": {"think": "parallel", "think_ms": "1", "in_flight": "8"},
    "workers": {"worker": "uneven.py:play"},
}


@pytest.mark.parametrize(("load", "warmup_s"), [("bulk", 0), *((load, 1000) for load in LOADS)])
def test_a_load_that_reaches_the_limit_of_requests_stops_there(load, warmup_s, monkeypatch):
    monkeypatch.setattr(limits, "RECORDED_REQUESTS", 800)
    monkeypatch.setattr("bench.roles.observer.until_stopped", nullcontext)  # needs the main thread
    Path("uneven.py").write_text(UNEVEN)
    user_code.resolve(f"{Path.cwd()}/uneven.py:play")  # before two threads race to import it
    flags = {"model": "noop", "state_size": "4", "device": "cpu", "max_wait_ms": "0"}
    flags |= {"observers": "2", "duration_s": "1000", "warmup_s": str(warmup_s), **LOADS[load]}
    point = make_plan(flags).points[0]
    job = Job(point=point, transport="tcp")
    group = Coordinator(in_threads(point), "127.0.0.1").measure(job, 0, ("127.0.0.1", 0))
    fullest = max((group.tables[f"{name}/sends"] for name in point.observer_names), key=len)
    assert len(fullest) >= 400 and (fullest["episode"] >= 0).argmax() <= 201
    events = read_group(group, point, Path())
    assert summarise(events).cut_short == (("warm_up", "window") if warmup_s else ("window",))
    (stop,) = (phase for phase in events.processes[0].slices if phase.name == "stop")
    assert events.window[0] < events.window[1] <= stop.start
