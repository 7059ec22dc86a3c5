import compileall
import contextlib
import gc
import os
from pathlib import Path

import hypothesis
import pytest

from bench.plan.settings import Options

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.launching", "tests.sessions")

# `--device auto` must mean the CPU in every test. The GPU tests start processes with this instead.
MACHINE_ENVIRONMENT = dict(os.environ)
os.environ["CUDA_VISIBLE_DEVICES"] = ""
# Plain, unoptimised C++ gives the same answers, and compiles in much less time.
os.environ |= {"TORCHINDUCTOR_VEC_ISA_OK": "0", "AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL": "O0"}


def pytest_sessionstart():
    """Where Python may not cache bytecode itself, each launch would spend a second compiling."""
    compileall.compile_dir(Path(__file__).parents[1] / "bench", quiet=2)


def pytest_collection_finish():
    """Keep pytest's own objects out of two searches that would walk them again and again."""
    from bench.devices import generators

    generators._LIBRARIES.add("_pytest")  # a model with an `assert` refers to the whole session
    gc.freeze()


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def machine_environment():
    return MACHINE_ENVIRONMENT


@pytest.fixture(scope="session")
def shared_supervisor():
    from tests.sessions import open_supervisor

    with open_supervisor() as supervisor:
        yield supervisor


@pytest.fixture
def supervisor(shared_supervisor, tmp_path):
    """One whose fork server has torch imported already, and works in this test's folder."""
    shared_supervisor.inspect(Options(), [], str(tmp_path))
    yield shared_supervisor
    shared_supervisor.abort_group()


@pytest.fixture
def measure(supervisor):
    """Takes a command line. The groups are real processes, and all else happens in this one."""
    from tests.sessions import Measured

    return lambda *words: Measured(supervisor, words)


@pytest.fixture
def virtual(monkeypatch):
    """With this fixture, every group is measured on a virtual clock, and starts no process."""
    from tests.virtual.machine import VirtualMachine

    machine = VirtualMachine()
    monkeypatch.setattr("bench.processes.supervisor.groups.measure_group", machine.measure_group)
    return machine


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs a command that starts no process, and returns what it printed.

    Its charts are made but not drawn, which would take most of a small command's time.
    """
    from bench.cli.main import main

    monkeypatch.setattr("signal.signal", lambda *args: None)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **how: to.write("<svg/>"))

    def run(*words, code=0):
        capsys.readouterr()
        assert main([str(word) for word in words]) == code
        return capsys.readouterr()

    return run


@pytest.fixture
def measuring_command(command, supervisor, monkeypatch):
    """Like `command`, for any command: those that measure share the tests' fork server."""

    @contextlib.contextmanager
    def lend():
        supervisor.inspect(Options(), [], os.getcwd())
        try:
            yield supervisor
        finally:
            supervisor.abort_group()

    for module in ("session", "forward"):
        monkeypatch.setattr(f"bench.experiment.{module}.Supervisor", lend)
    return command


@pytest.fixture
def many_files():
    """Every descriptor that is opened after this has a number that `select.select` refuses."""
    from bench.host.process import raise_file_limit

    if raise_file_limit() < 2048:
        pytest.skip("needs a higher limit of open files")
    held = [os.open(os.devnull, os.O_RDONLY) for _ in range(1024)]
    yield
    for descriptor in held:
        os.close(descriptor)
