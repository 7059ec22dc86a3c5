"""`bench.Server` in a notebook, from another host, and compiled."""

import contextlib
import importlib.util
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import bench
from tests import users_served
from tests.launching import ROOT, Launch, need, site, until
from tests.processes.test_hosts import AHEAD_NS, Hosts, ip

OURS = {"PYTHONPATH": str(ROOT)}


@pytest.mark.soak
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "settings",
    [{"compile": "aot"}, {"compile": "inductor"}, {"compile": "aot", "precision": "bf16"}],
    ids=str,
)
def test_compiled_code_follows_an_update(settings):
    need(shutil.which("g++"), "a C++ compiler")
    torch.manual_seed(0)
    (net, example), tolerance = users_served.assorted(), 0.05 if "precision" in settings else 1e-4
    states = torch.rand(3, *example.shape)
    with bench.Server(
        net, example=example, observers=1, states_per_request=3, **settings
    ) as server:
        for _ in range(3):
            replies = server.client().many(states.numpy())
            assert np.allclose(replies, net.eval()(states).detach(), atol=tolerance)
            net = users_served.Assorted()
            server.update(net.state_dict())


@pytest.mark.soak
def test_the_example_learns():
    need(importlib.util.find_spec("gymnasium"), "gymnasium")
    run = Launch(ROOT / "examples/learn_cartpole.py", launcher=[sys.executable], env=OURS).finish()
    lengths = [int(line.split()[4]) for line in run.out.splitlines()]
    assert lengths[0] < 30 and lengths[-1] > 150 and not run.err


@pytest.mark.soak
def test_the_league_example_gets_better():
    run = Launch(ROOT / "examples/league.py", launcher=[sys.executable], env=OURS).finish()
    won = [int(line.split()[3].rstrip("%")) for line in run.out.splitlines()]
    assert won[0] + 10 < won[-1] and won[-1] > 70 and not run.err


@pytest.mark.soak
@pytest.mark.parametrize("flags", [[], ["--transport", "tcp", "--overlap", "--agents", 2]], ids=str)
def test_no_reply_is_wrong_while_all_goes_wrong(flags):
    words = (ROOT / "tools/server_soak.py", "--requests", 300_000, *flags)
    assert "MB on disk" in Launch(*words, launcher=[sys.executable], env=OURS).finish().out


CELLS = [
    """
import time, numpy as np, torch, bench
class Net(torch.nn.Linear):
    def forward(self, states):
        time.sleep(states[:, 0].max().item() * (states[0, 1].item() == 7))
        return super().forward(states) * 0 + self.bias
net = Net(2, 1)
server = bench.Server(model=net, example=np.zeros(2, np.float32))
infer = server.client()
""",
    "infer(np.array([3, 7]))",
    "print(server.update({'weight': net.weight, 'bias': [5.0]}), infer([0, 0]), infer.version)",
]


@pytest.mark.soak
def test_a_notebook_s_class_is_served_through_an_interrupt_and_until_a_restart(monkeypatch):
    need(importlib.util.find_spec("ipykernel"), "ipykernel")
    from jupyter_client.manager import start_new_kernel

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    manager, kernel = start_new_kernel()
    try:
        printed = []

        def run(cell):
            reply = kernel.execute_interactive(
                cell, timeout=100, output_hook=lambda m: printed.append(m["content"].get("text"))
            )
            return reply["content"].get("ename")

        assert run(CELLS[0]) is None
        started = psutil.Process(manager.provisioner.pid).children(recursive=True)
        threading.Timer(1, manager.interrupt_kernel).start()
        assert run(CELLS[1]) == "KeyboardInterrupt"
        assert run(CELLS[2]) is None and "".join(filter(None, printed)) == "1 [5.] 1\n"
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert len(started) == 2
    until(lambda: not any(p.is_running() and p.status() != "zombie" for p in started), 5)


OWNER = """
import os, pickle, time, bench
from tests.server.clients import STAMPED, weights
settings = dict(observers=1, timeout_s=3, record="tl")
with bench.Server(STAMPED, address="0.0.0.0", **settings) as server:
    server.update(weights(1))
    open("client.tmp", "wb").write(pickle.dumps(server.client()))
    os.rename("client.tmp", "client")
    for clients in (1, 0):
        while server.stats()["clients"] != clients:
            time.sleep(0.01)
"""
WORKER = """
import pickle, sys, bench
from tests.server.clients import ask
infer = pickle.load(open("client", "rb"))
try:
    while True:
        print(ask(infer)[-1], "torch" in sys.modules, flush=True)
except bench.RunFailed as error:
    print(error)
"""


@pytest.mark.soak
def test_another_host_is_served_recorded_and_lost():
    other_host = (
        f"import socket, sys, time\nsys.path.append({str(ROOT)!r})\n"
        "socket.gethostname = lambda: 'host2'\nreal = time.perf_counter_ns\n"
        f"time.perf_counter_ns = lambda: real() + {AHEAD_NS}"
    )
    with contextlib.ExitStack() as stack:
        names = Hosts(stack).names
        here, there = (["ip", "netns", "exec", name, sys.executable, "-c"] for name in names)
        owner = stack.enter_context(Launch(OWNER, launcher=here, env=OURS))
        until(lambda: Path("client").exists() or owner.err)
        worker = stack.enter_context(Launch(WORKER, launcher=there, env=site(".", other_host)))
        until(lambda: worker.out or worker.err)
        ip(f"-n {names[0]} link set {names[0]} down")
        owner.finish(), worker.finish()
    *answers, last = worker.out.splitlines()
    assert set(answers) == {"1 False"} and "lost the server at 10.77.0.1" in last
    (result,) = bench.load("tl")["benchmark_results"]
    assert result["clock"]["offsets_s"]["client"] == pytest.approx(AHEAD_NS / 1e9, abs=0.01)
    assert 0 < result["stages_s"]["to_agent"]["p50"] < 0.01
