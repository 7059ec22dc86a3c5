"""How a `bench.Server` fails and ends, and what it leaves behind."""

import atexit
import gc
import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

import bench
from tests.launching import ROOT, Launch, until
from tests.server.clients import BREAK, HANG, SLOW, STAMPED, ask, state, weights


def agent_of(server):
    (agent,) = psutil.Process(server._owner._supervisor.pid).children()
    return agent


def footprint():
    gc.collect()  # or an earlier test's sockets might be closed between two of these
    own, maps = psutil.Process(), Path("/proc/self/maps").read_text()
    handlers = [signal.getsignal(signum) for signum in signal.Signals]
    return own.children(), own.num_fds(), threading.enumerate(), handlers, maps.count("actorbench")


@pytest.mark.parametrize(
    ("transport", "fault", "cause"),
    [
        ("shm", "raise", r"(?s)users_served\.py.*the model's own bug"),
        ("tcp", "kill", r"agent died \(signal 9\)"),
        pytest.param("tcp", "raise", "the model's own bug", marks=pytest.mark.soak),
        pytest.param("shm", "kill", r"agent died \(signal 9\)", marks=pytest.mark.soak),
        pytest.param("shm", "hang", r"(?s)hung for 2 s.*time\.sleep", marks=pytest.mark.soak),
        pytest.param("tcp", "stop", "was stopped by a signal", marks=pytest.mark.soak),
    ],
)
def test_every_waiting_and_later_call_gets_the_cause(transport, fault, cause):
    before = footprint()
    settings = {"transport": transport, "observers": 3, "max_wait_ms": 1500, "timeout_s": 2}
    with bench.Server(STAMPED, **settings) as server, ThreadPoolExecutor(2) as threads:
        idle, waiting, faulty = (server.client() for _ in range(3))
        ask(idle, count=1)
        calls = [threads.submit(waiting, state(0))]
        until(lambda: server.stats()["clients"] == 2)
        if fault in ("raise", "hang"):
            calls.append(threads.submit(faulty, state(0, BREAK if fault == "raise" else HANG)))
            until(lambda: server.stats()["waiting"] == 2)
            idle.close()  # now all are in
        else:
            agent_of(server).send_signal(signal.SIGKILL if fault == "kill" else signal.SIGSTOP)
        later = [lambda: idle(state(0)), lambda: server.client()(state(0)), server.stats]
        later.append(lambda: server.update(weights(1)))
        for call in [*(each.result for each in calls), *later]:
            with pytest.raises(bench.RunFailed, match=cause) as raised:
                call()
            assert not isinstance(raised.value, bench.Stop)
    assert footprint() == before
    with pytest.raises(bench.Stop, match=cause):  # so even a worker that goes on after errors ends
        idle(state(0))


def test_a_waiting_call_gets_the_cause_even_if_the_agent_is_slow_to_report_it():
    model = STAMPED.replace(":stamped", ":slow_to_report")
    with bench.Server(model) as server, pytest.raises(bench.RunFailed, match="the model's own bug"):
        server.client()(state(0, BREAK))


def test_a_waiting_call_gets_the_cause_even_if_the_owner_closes_at_once():
    with ThreadPoolExecutor(1) as threads:
        with pytest.raises(bench.RunFailed), bench.Server(STAMPED) as server:
            waiting = threads.submit(server.client(), state(0, BREAK))
            while True:
                server.stats()
        assert "own bug" in str(waiting.exception(10))


def test_closing_stops_the_workers_and_leaves_nothing():
    before = footprint()
    with ThreadPoolExecutor(1) as threads:
        with bench.Server(STAMPED, observers=2, max_wait_ms=0) as server:
            idle, agent = server.client(), agent_of(server)
            server.update(weights(1)), ask(idle, count=1)
            waiting = threads.submit(server.client(), state(0, SLOW))
            until(lambda: server.stats()["clients"] == 2)
        assert isinstance(waiting.exception(10), bench.Stop)
    assert footprint() == before and not agent.is_running()
    for call in (lambda: idle(state(0)), server.stats):
        with pytest.raises(bench.RunFailed, match="closed"):
            call()
    for call in (lambda: idle(state(0)), lambda: idle.using("other")):
        with pytest.raises(bench.Stop, match="closed") as raised:
            call()
        assert not isinstance(raised.value, Exception)


def test_a_closed_server_lets_its_model_finish_its_files():
    def make():
        log = open("log", "w")  # noqa: SIM115
        atexit.register(log.write, "the last line")
        return lambda states: states, np.zeros(1)

    with bench.Server(make) as server:
        server.client()([1.0])
    assert Path("log").read_text() == "the last line"


def test_a_very_long_error_does_not_hold_up_closing():
    def model(states):
        sevens.extend(states[states == 7])
        if sevens:
            raise ValueError("long " * 200_000)
        return states

    sevens = []
    with bench.Server(model, example=np.zeros(1)) as server, pytest.raises(bench.RunFailed):
        server.client()([7.0])
    assert server._owner._supervisor.returncode == 0  # and so it was not killed


def test_what_cannot_start_says_why():
    before = footprint()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with pytest.raises(bench.BadInput, match=f"cannot listen on {address}"):
            bench.Server(address=address)
    for wrong in (
        {"address": "::1"},
        {"record": os.devnull},
        {"record_mb": 0},
        {"model": threading.Lock()},
    ):
        with pytest.raises(bench.BadInput):
            bench.Server(**wrong)
    assert footprint() == before


UNGUARDED = """
import multiprocessing, time
import numpy as np
import bench

def make():
    return lambda states: states * 2, np.zeros(2)

def work(infer):
    try:
        while True:
            assert infer(np.ones(2)).tolist() == [2, 2]
    except bench.Stop:
        print("stopped", flush=True)

server = bench.Server(model="script.py:make", transport="tcp")
try:
    server.update({})
except bench.BadInput as error:
    print(error)
multiprocessing.get_context("fork").Process(target=work, args=(server.client(),)).start()
while not server.stats()["states_per_s"]:
    time.sleep(0.01)
print("serving", flush=True)
time.sleep(600)
"""


def test_a_script_needs_no_guard_and_its_death_ends_the_server():
    Path("script.py").write_text(UNGUARDED)
    with Launch("script.py", launcher=[sys.executable], env={"PYTHONPATH": str(ROOT)}) as run:
        until(lambda: "serving" in run.out or run.process.poll() is not None)
        run.process.kill()
        run.finish(-signal.SIGKILL)
    assert run.out.splitlines()[1:] == ["serving", "stopped"] and not run.err
    assert "no torch module" in run.out
