"""Slow models, crowded hosts, closed pipes and terminals, and what is said about the set-up."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from bench.errors import RunFailed
from bench.experiment import launch as launching
from bench.plan.sweep import make_plan
from bench.processes.messages import AllJoined, Done, Joining
from bench.processes.supervisor import supervisor as supervising
from tests.launching import LOCAL, QUICK, Launch, launch_run, sim, site, torchrun, until, written

ONE = ["--observers", 1, *QUICK]


def test_observers_that_queue_behind_a_slow_model_do_not_hang(measure, tmp_path):
    flags = ["--device", sim(tmp_path, 300), "--batch", False, "--observers", 7, "--timeout_s", 1]
    (result,) = measure(
        *flags, "--steps", 1, "--episodes", 1, "--warmup_s", 0, "--transport", "shm"
    ).results()
    assert result["observer latency (seconds)"]["max"] > 2


@pytest.mark.soak
def test_timing_a_slow_model_after_the_load_is_no_hang(measure):
    Path("slow.py").write_text(
        "import time\ndef make():\n    return lambda x: (time.sleep(0.7 * (len(x) != 2)), x)[1]\n"
    )
    flags = ["--model", "slow.py:make", "--observers", 1, "--in_flight", 5, "--timeout_s", 2]
    assert measure(*flags, "--steps", 5, "--episodes", 1, "--warmup_s", 0).results()


def joining_with(supervisor, monkeypatch, heard):
    """Each item is heard after 20 s."""
    now_s = [0]

    def listen(timeout_s):
        now_s[0] += 20
        return [(0, heard.pop(0))] if heard else []

    monkeypatch.setattr(supervisor, "_listen", listen)
    monkeypatch.setattr(supervising.time, "monotonic", lambda: now_s[0])
    supervisor.expect_measurement(timeout_s=1)


def test_a_group_may_join_for_as_long_as_it_makes_progress(monkeypatch):
    joining_with(supervising.Supervisor(), monkeypatch, [*[Joining()] * 50, AllJoined(), Done()])
    with pytest.raises(RunFailed, match="hung for 30 s while its members were joining"):
        joining_with(supervising.Supervisor(), monkeypatch, [Joining()])


@pytest.mark.parametrize(("observers", "warns"), [(8, False), (256, True)])
def test_far_more_processes_than_cores_get_a_warning_at_once(observers, warns, capsys, monkeypatch):
    monkeypatch.setattr("bench.host.machine.usable_cores", lambda: 2)
    launching.warn_if_crowded(make_plan({"observers": str(observers)}), world=None)
    advice = "--think parallel --observers 4 --in_flight 64"
    assert (advice in capsys.readouterr().err) == warns


def test_a_reader_that_leaves_early_does_not_end_a_sweep():
    Path("w.py").write_text("def play(infer, *, rank, seed):\n    print(infer([0] * 4))\n")
    flags = [*ONE, "--worker", "w.py:play", "--state_size", 4, "--seed", "0,1", "--run_dir", "run"]
    line = subprocess.list2cmdline(map(str, [*LOCAL, *flags])) + " 2>&1 | head -1"
    done = Launch(line, launcher=["bash", "-o", "pipefail", "-c"]).finish()
    assert done.out == "point 1/2 seed=0\n" and written("run")["complete"]


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_while_libraries_load_prints_no_traceback(signum, tmp_path):
    code = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'numpy'"
        f" and os.kill(os.getpid(), {int(signum)}))"
    )
    assert launch_run(code=130, env=site(tmp_path, code)).err == "error: interrupted\n"


def test_a_closed_terminal_leaves_no_half_written_file(tmp_path):
    code = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'os.rename' and 'trace.json' in str(args[0])"
        f" and os.kill(os.getpid(), {int(signal.SIGHUP)}))"
    )
    (tmp_path / "tmp").mkdir()
    env = site(tmp_path, code) | {"TMPDIR": str(tmp_path / "tmp")}
    launch_run(
        *ONE, code=130, env=env, preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)
    )
    until(lambda: not [*tmp_path.rglob("*.tmp"), *tmp_path.glob("tmp/actorbench*")], 1)


DEPRECATED = """
import importlib.abc, sys, warnings

class Finder(importlib.abc.MetaPathFinder):
    def find_spec(self, name, path, target=None):
        if name == "torch.distributed.rpc":
            warnings.warn("torch.distributed.rpc is deprecated", FutureWarning)
        if name == "bench.processes.member.rpc_control":
            rpc = sys.modules["torch.distributed.rpc"]
            init = rpc.init_rpc
            def warning_init(*args, **options):
                warnings.warn("init_rpc is deprecated", FutureWarning)
                init(*args, **options)
            rpc.init_rpc = warning_init

sys.meta_path.insert(0, Finder())
"""


def test_what_concerns_the_whole_run_is_said_once(tmp_path):
    env = site(tmp_path, DEPRECATED) | {"GLOO_SOCKET_IFNAME": "eth7"}
    err = launch_run(*ONE, "--repeats", 2, env=env).err
    assert err.count("deprecated") == 1 and "warning: torch says: " in err
    assert "--transport shm and tcp need no RPC" in err
    assert err.count("GLOO_SOCKET_IFNAME=eth7 is set aside") == 1


@pytest.mark.soak
def test_it_says_when_rank_0_forks_the_other_ranks_members():
    def one_core():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])

    err = launch_run(*QUICK, "--repeats", 2, launcher=torchrun(3), preexec_fn=one_core).err
    assert err.count("rank 0 forks all of them") == 1
