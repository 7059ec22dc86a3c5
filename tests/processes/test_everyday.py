import contextlib
import json
import resource
import socket
from pathlib import Path

import psutil
import pytest
from msgspec import structs
from torch.distributed.run import get_args_parser

from bench.cli import flags
from bench.cli.main import main
from bench.experiment.launch import without_missing_rpc
from bench.plan.settings import Options
from bench.plan.sweep import make_plan
from tests.launching import (
    NO_RPC,
    QUICK,
    ROOT,
    Launch,
    errors_in,
    launch,
    launch_run,
    site,
    torchrun,
    until,
    written,
)
from tests.sessions import open_supervisor


@pytest.mark.soak
def test_32_observers_under_a_low_file_limit():
    def lower():
        resource.setrlimit(
            resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
        )

    (result,) = launch_run("--observers", 32, *QUICK, preexec_fn=lower).results()
    assert result["requests"] == 640 and result["resolved"]["transport"] == "rpc_tcp"


def test_two_runs_at_once_listen_on_loopback_only():
    flags = ("--observers", 2, "--duration_s", 2)
    with Launch(*flags) as one, Launch(*flags, "--transport", "tcp") as other:
        addresses = []

        def listening():
            addresses[:] = [
                connection.laddr.ip
                for process in one.processes() + other.processes()
                for connection in process.net_connections()
                if connection.status == psutil.CONN_LISTEN
            ]
            return (
                len(addresses) >= 8
            )  # one has RPC x 4, a store and a clock; the other tcp and a clock

        until(listening)
        assert set(addresses) == {"127.0.0.1"}
        one.finish(), other.finish()
    assert len(list(Path("reports").glob("*/report.html"))) == 2


def test_odd_paths_in_an_ascii_locale():
    folder = Path("mes données")
    folder.mkdir()
    (folder / "réseau à moi.py").write_text("import torch\nnet = torch.nn.Identity")
    done = launch(
        *("--model", "réseau à moi.py:net", "--run_dir", "é è", "--observers", 1, *QUICK),
        cwd=folder,
        env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"},
    )
    assert done.results("é è")[0]["requests"] == 20 and (folder / "é è/report.html").exists()


def test_every_flag_passes_through_torchrun_s_parser():
    for command in flags.COMMANDS:
        for flag in flags.build(flags.COMMANDS[command])._option_string_actions:
            for word in {flag, flag.replace("_", "-")}:
                given = get_args_parser().parse_args(["launch.py", command, word, "1"])
                assert given.training_script_args == [command, word, "1"]


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_a_hundred_groups_in_a_row():
    done = Launch("--repeats", 100, *QUICK, "--run_dir", "run").finish(0, 800)
    assert len(done.results()[0]["per_repeat"]["requests_per_s"]["values"]) == 100
    assert len(done.err.splitlines()) == 100


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--world_size", "2"], "at least one observer"),
        (["--think_ms", "-1"], "think_ms '-1'"),
        (["--wolrd_size", "4"], "did you mean --world_size"),
        (["comapre"], "did you mean compare"),
        (["--device", "sim:absent.yaml"], "no file absent.yaml"),
        (["--master_addr", "192.0.2.1"], "not this host"),
        (["--resume", "absent"], "no run folder"),
        (["--resume", "absent", "--steps", "3"], "cannot take --steps"),
        (["report", "absent"], "absent is no folder"),
        (["advise", "--think_ms", "1,2"], "think_ms is swept"),
        (["forward", "--device", "sim:rtx3090"], "real device"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(words, cause, capsys, monkeypatch):
    monkeypatch.setattr("bench.processes.supervisor.connections.start_fork_server", None)
    monkeypatch.setattr("signal.signal", lambda *args: None)
    assert main(words) == 2
    assert cause in capsys.readouterr().err and not list(Path().iterdir())


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--device", "cuda"], "has no GPU"),
        (["--model", "absent.py:net"], f"host {socket.gethostname()} has no file absent.py"),
        (["--output_file_path", "absent/r.json"], "cannot write absent/r.json"),
        (["--master_port", "BUSY"], "Address already in use"),
    ],
)
def test_what_the_machine_lacks_is_refused_before_measuring(words, cause, measuring_command):
    with socket.create_server(("127.0.0.1", 0)) as busy:
        words = [busy.getsockname()[1] if word == "BUSY" else word for word in words]
        err = measuring_command(*words, "--run_dir", "run", code=2).err
    assert cause in errors_in(err)[0] and not Path("run").exists() and "Traceback" not in err


@pytest.fixture(scope="module")
def supervisor_without_rpc(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        supervisor = stack.enter_context(open_supervisor())
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", site(tmp_path_factory.mktemp("site"), NO_RPC)["PYTHONPATH"])
            supervisor.inspect(Options(), [])
        yield supervisor


class TestWithoutRpc:
    @pytest.fixture
    def shared_supervisor(self, supervisor_without_rpc):
        return supervisor_without_rpc

    def transports(self):
        """Each as the run's settings name it, and as it ran."""
        points = json.loads(Path("run/run.json").read_text())["points"]
        ran = [each["resolved"]["transport"] for each in written("run")["benchmark_results"]]
        return set(zip((point["transport"] for point in points), ran, strict=True))

    def test_the_default_is_shm(self, measuring_command):
        err = measuring_command("--observers", 2, *QUICK, "--run_dir", "run").err
        assert "has no RPC, so the default transport is shm" in err
        assert self.transports() == {("shm", "shm")}

    def test_on_several_hosts_it_is_tcp(self, supervisor):
        (here,) = supervisor.inspect(Options(), [])
        hosts = [here, here, structs.replace(here, host_id="another")]
        plan = without_missing_rpc(make_plan({"observers": "1"}), hosts)
        assert [point.transport for point in plan.points] == ["tcp"]

    def test_a_sweep_leaves_rpc_out(self, measuring_command):
        flags = ("--observers", 1, "--transport", "rpc,tcp,local", *QUICK, "--run_dir", "run")
        assert "its transports are left out" in measuring_command(*flags).err
        assert self.transports() == {("tcp", "tcp"), ("local", "local")}

    def test_rpc_alone_is_refused_before_measuring(self, measuring_command):
        err = measuring_command("--transport", "rpc", "--run_dir", "run", code=2).err
        assert errors_in(err)[0].endswith("its torch has no RPC; use --transport shm")
        assert not Path("run").exists()

    def test_a_run_over_rpc_cannot_be_resumed(self, measuring_command):
        measuring_command("--observers", 1, *QUICK, "--run_dir", "run")
        header = Path("run/run.json")
        header.write_text(header.read_text().replace('"transport": "shm"', '"transport": "rpc"'))
        Path("run/raw/point1-repeat1.npz").unlink()
        err = measuring_command("run", "--resume", "run", code=2).err
        assert "finish it with a torch that has it" in errors_in(err)[0]

    @pytest.mark.parametrize("words", [["advise"], ["tune", "--trials", 2]])
    def test_advise_and_tune_work(self, words, measuring_command):
        brief = ("--observers", 1, "--duration_s", 0.05, "--warmup_s", 0, "--repeats", 2)
        measuring_command(*words, *brief, "--model", "noop", "--run_dir", "run")
        assert self.transports() - {("local", "local")} == {("shm", "shm")}


def test_an_existing_run_folder_is_never_overwritten(measuring_command):
    Path("run").mkdir()
    Path("run/run.json").write_text("mine")
    assert "not empty" in errors_in(measuring_command("--run_dir", "run", code=2).err)[0]
    assert Path("run/run.json").read_text() == "mine"


@pytest.mark.soak
def test_too_few_ranks():
    done = launch_run("--world_size", "3,4", launcher=torchrun(3), code=1)
    (error,) = done.errors
    assert "needs more ranks than torchrun's 3" in error and "exitcode: 2" in done.err


def test_refusals_at_the_limits_are_quick_under_a_cap():
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1 << 30, 1 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (5, 5))

    levels = (f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 9}x]\n" for i in range(15))
    Path("bomb.yaml").write_text("a0: &a0 x\n" + "".join(levels))
    many = ",".join(map(str, range(1, 900)))
    for words in (
        ["--config", "bomb.yaml"],
        ["--config", "/dev/zero"],
        ["--seed", many, "--steps", many, "--width", many],
        ["--state_size", "99999-99999-99999"],
    ):
        assert "limit" in launch(*words, code=2, preexec_fn=cap).errors[0]


def test_only_the_two_seams_import_torch_distributed():
    users = {
        path.relative_to(ROOT / "bench").as_posix()
        for path in (ROOT / "bench").rglob("*.py")
        if any(words in path.read_text() for words in ("torch.distributed", "import distributed"))
    }
    assert {name for name in users if not name.startswith("processes/")} == {"wire/rpc.py"}


@pytest.mark.soak
def test_ranks_meet_though_their_nodes_have_counted_different_restarts():
    Path("script.py").write_text(
        "import os, bench\n"
        "os.environ['TORCHELASTIC_RESTART_COUNT'] = os.environ['RANK']\n"
        "for name in ('first', 'run'):  # the second finds the first's keys in the store\n"
        "    bench.run(transport='tcp', duration_s=0.05, warmup_s=0, timeout_s=20, run_dir=name)\n"
    )
    assert Launch("script.py", launcher=torchrun(3)[:-1]).finish().report()["complete"]
