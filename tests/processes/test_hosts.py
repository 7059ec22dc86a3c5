"""Two hosts, as two network namespaces with their own names, folders and clocks."""

import contextlib
import json
import shutil
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest

from bench.analysis.metrics.stages import find_transit, stages
from bench.store.folder import RunFolder
from tests.launching import NO_RPC, QUICK, ROOT, Launch, codes, need, site, torchrun, until

AHEAD_NS, DRIFT = 3 * 3600 * 10**9, 100e-6


def ip(words):
    subprocess.run(["ip", *words.split()], check=True, capture_output=True)


class Hosts:
    def __init__(self, stack, delay_ms=0):
        self.names = a, b = [f"ab{uuid.uuid4().hex[:8]}" for _ in range(2)]
        self._stack = stack
        can = shutil.which("ip") and not subprocess.run(["ip", "netns", "add", a]).returncode
        need(can, "network namespaces")
        stack.callback(ip, f"netns del {a}")
        ip(f"netns add {b}")
        stack.callback(ip, f"netns del {b}")
        if delay_ms:
            script = Path(__file__).with_name("delay_link.py")
            words = ["ip", "netns", "exec", a, sys.executable, script, a, b, str(delay_ms)]
            relay = stack.enter_context(subprocess.Popen(words, stdout=subprocess.PIPE))
            stack.callback(relay.kill)
            relay.stdout.readline()
            ip(f"-n {a} link set {b} netns {b}")
        else:
            ip(f"-n {a} link add {a} type veth peer name {b} netns {b}")
        for number, name in enumerate(self.names, 1):
            ip(f"-n {name} addr add 10.77.0.{number}/24 dev {name}")
            ip(f"-n {name} link set {name} up")
            ip(f"-n {name} link set lo up")
            Path(f"host{number}").mkdir()

    def launch(self, *words, setup=""):
        """Ranks 0 and 1 are on host1, and ranks 2 and 3 on host2."""
        self.origin_ns, runs = time.perf_counter_ns(), []
        skew = (
            "real = time.perf_counter_ns\ndef skewed():\n now = real()\n"
            f" return now + {AHEAD_NS} + int((now - {self.origin_ns}) * {DRIFT})\n"
            "time.perf_counter_ns = skewed"
        )
        for node, name in enumerate(self.names):
            own = ("--nnodes", 2, "--node-rank", node, "--master-addr", "10.77.0.1")
            host = f"host{node + 1}"
            code = f"import socket, time\nsocket.gethostname = lambda: {host!r}\n" + skew * node
            code += f"\n{setup}"
            launcher = ["ip", "netns", "exec", name, *torchrun(2, *own, "--master-port", 29500)]
            run = Launch(
                *words, "--run_dir", "run", launcher=launcher, cwd=host, env=site(".", code)
            )
            runs.append(self._stack.enter_context(run))
        return runs


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


def test_a_clock_that_is_hours_off_and_drifts_is_corrected(stack):
    hosts = Hosts(stack)
    first, second = hosts.launch("--transport", "rpc,tcp", "--duration_s", 2, "--think_ms", 1)
    first.finish(), second.finish()
    assert second.out == "" and not (second.cwd / "run").exists()
    for index, result in enumerate(first.results()):
        clock, record = result["clock"], RunFolder(first.cwd / "run").load(index, 0)
        assert result["resolved"]["hosts"] == ["host1", "host2"]
        assert result["resolved"]["transport"] == ("rpc_tcp", "tcp")[index]
        assert clock["offsets_s"]["agent"] == 0 and clock["out_of_order_beyond_bound"] == 0
        for name in ("observer2", "observer3"):
            probes = record.tables[f"{name}/probes"]
            probes = probes[probes["round"] == 0]
            at_ns = probes["reference"][(probes["received"] - probes["sent"]).argmin()]
            truth_s = (AHEAD_NS + (at_ns - hosts.origin_ns) * DRIFT) / 1e9
            assert abs(clock["offsets_s"][name] - truth_s) <= clock["bounds_s"][name] < 0.001
            assert abs(clock["drifts_ppm"][name] - 100) <= clock["bounds_s"][name] * 1e6


@pytest.mark.soak
def test_a_learner_s_weights_reach_another_host(stack):
    code = ROOT / "tests/learner/users_code.py"
    own = ("--model", f"{code}:linear", "--worker", f"{code}:notes_replies")
    turns = ("--train_batch", 16, "--train_queue", 0, "--duration_s", 0.1, "--warmup_s", 0)
    first, second = Hosts(stack).launch(*own, *turns, "--transport", "rpc,local")
    first.finish(), second.finish()
    for result in first.results():
        assert result["learner"]["lag"]["max"] == 0 and result["learner"]["steps"] >= 3
        assert "shm" not in str(result["findings"])
    assert first.results()[0]["resolved"]["spare_ranks"] == 0
    assert len(set(json.loads((second.cwd / "replies2.json").read_text())[:32])) == 4


@pytest.mark.soak
def test_without_rpc_on_one_host_the_default_is_tcp(stack):
    first, second = Hosts(stack).launch(
        *QUICK, setup=f"if socket.gethostname() == 'host2':\n exec({NO_RPC!r})"
    )
    first.finish(), second.finish()
    assert "host host2: its torch has no RPC, so the default transport is tcp" in first.err
    (result,) = first.results()
    assert result["resolved"]["transport"] == "tcp" and result["requests"] == 40


@pytest.mark.soak
def test_cutting_the_link_ends_the_run_on_both_hosts(stack):
    hosts = Hosts(stack)
    first, second = hosts.launch("--transport", "tcp", "--duration_s", 600)
    second.named("observer3")
    time.sleep(2)
    ip(f"-n {hosts.names[0]} link set {hosts.names[0]} down")
    until(lambda: first.errors and second.errors, 10)
    assert "host2" in first.errors[0] and "cut off" in second.errors[0]
    first.finish(1), second.finish(1)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--transport", "local", "--model", "net.py:net"], "host host2 has no file net.py"),
        (["--transport", "shm"], "needs one host"),
    ],
)
def test_what_cannot_work_across_hosts_is_refused_on_both(words, cause, stack):
    hosts = Hosts(stack)
    Path("host1/net.py").write_text("import torch\nnet = torch.nn.Identity")
    for run in hosts.launch(*words, *QUICK):
        assert cause in run.finish(1).errors[0]


@pytest.mark.soak
def test_a_link_s_delay_shows_in_transit_and_widens_the_bound(stack):
    first, second = Hosts(stack, delay_ms=5).launch("--transport", "rpc,tcp", "--duration_s", 2)
    first.finish(), second.finish()
    for index, result in enumerate(first.results()):
        group = first.group(index)
        times_ns = dict(stages(group, find_transit(group)))
        for name in ("to_agent", "to_observer"):
            assert result["stages_s"][name]["p50"] > 0.0045
            # The relay adds its own wait for a core, so only the quickest show the delay alone.
            assert np.nanmin(times_ns[name]) < 8e6
        assert 0.005 <= result["clock"]["worst_bound_s"] < 0.008
        assert "clock_uncertain" in codes(result)
