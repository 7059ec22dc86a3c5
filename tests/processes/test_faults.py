"""Whatever fails, the run ends soon, says why once, keeps what finished and leaves nothing."""

import itertools
import json
import os
import resource
import signal
import socket
import time

import pytest

from tests.launching import (
    LOCAL,
    QUICK,
    ROOT,
    USERS,
    Launch,
    free_port,
    launch,
    site,
    torchrun,
    until,
)

# The first point ends at once, and the second never.
TWO_POINTS = ("--world_size", 4, "--duration_s", "0.05,600", "--warmup_s", 0, "--run_dir", "run")
RAISE_ON_SIGNAL = (
    "import signal\ndef fail(*_): raise ValueError('the injected fault')\n"
    "signal.signal(signal.SIGUSR1, fail)"
)
FAULTS = {
    "killed": (signal.SIGKILL, "died (signal 9)"),
    "stopped": (signal.SIGSTOP, "was stopped"),
    "raising": (signal.SIGUSR1, "the injected fault"),
}
MATRIX = itertools.product(
    ("coordinator", "agent", "observer3"), FAULTS, ("local", "torchrun"), ("start", "middle")
)
IN_SUITE = [
    ("observer3", "killed", "local", "middle"),
    ("agent", "stopped", "local", "start"),
    ("coordinator", "raising", "local", "middle"),
]


def soak(*values):
    return pytest.param(*values, marks=pytest.mark.soak)


def started(launcher, *words, **how):
    return Launch(*words, launcher=torchrun(4) if launcher == "torchrun" else LOCAL, **how)


def in_second_point(run):
    until(lambda: "point 2/2" in run.err or run.process.poll() is not None)
    run.named("observer3")
    time.sleep(1)


def ends_cleanly(run, code, *words, seconds=10):
    run.finish(code, seconds)
    (error,) = run.errors
    assert all(word in run.err[run.err.index(error) :] for word in words), run.err
    assert f'File "{ROOT}/bench' not in run.err
    return error


@pytest.mark.parametrize(
    ("who", "fault", "launcher", "when"), [c if c in IN_SUITE else soak(*c) for c in MATRIX]
)
def test_a_member_fails(who, fault, launcher, when, tmp_path):
    (signum, cause), segments, port = FAULTS[fault], set(os.listdir("/dev/shm")), free_port()
    flags = (*TWO_POINTS, "--master_port", port)
    with started(launcher, *flags, env=site(tmp_path, RAISE_ON_SIGNAL)) as run:
        if when == "middle":
            in_second_point(run)
        run.named(who).send_signal(signum)
        assert ends_cleanly(run, 1, cause).startswith(f"error: {who} ")
    assert run.report()["complete"] is False
    assert len(run.results()) == 1 or when == "start"
    until(lambda: set(os.listdir("/dev/shm")) <= segments)  # another test may have some for now
    socket.create_server(("127.0.0.1", port)).close()


@pytest.mark.parametrize(
    ("fault", "launcher", "words"),
    [
        ("raise", "local", ["agent raised ValueError during point 1", "users_code.py"]),
        soak("memory", "local", ["agent ran out of memory"]),
        ("hang", "local", ["agent hung for 2 s while running the model", "time.sleep(1000)"]),
        soak("lock", "local", ["agent hung for 2 s"]),
        soak("exit", "local", ["agent raised SystemExit"]),
        soak("raise", "torchrun", ["agent raised ValueError"]),
        soak("memory", "torchrun", ["agent ran out of memory"]),
        soak("hang", "torchrun", ["agent hung"]),
    ],
)
def test_a_model_fails_on_its_fiftieth_batch(fault, launcher, words):
    model = ("--model", f"{USERS}:faulty", "--model_args", json.dumps({"fault": fault}))
    model += ("--check", False)  # whose calls would be among the fifty
    with started(
        launcher, *model, "--world_size", 4, "--transport", "shm", "--timeout_s", 2
    ) as run:
        run.named("agent")
        ends_cleanly(run, 1, *words, seconds=12)
    assert run.err.count("ValueError: the user's own bug") == (fault == "raise")


def test_a_learner_that_dies_is_named():
    learner = ("--train_batch", 8, "--train_ms", 1, "--transport", "shm")
    with started("local", *TWO_POINTS, *learner) as run:
        in_second_point(run)
        run.named("learner").kill()
        assert ends_cleanly(run, 1).startswith("error: learner ")


def test_a_worker_that_never_calls_infer():
    with Launch("--worker", f"{USERS}:silent_worker", "--observers", 1, "--timeout_s", 1) as run:
        run.named("agent")
        ends_cleanly(run, 1, "observer2 hung", "did not call infer", seconds=11)


def test_a_long_point_is_no_hang_and_neither_is_a_low_rate(measure):
    flags = ("--observers", 1, "--rate", 0.4, "--arrivals", "even", "--steps", 2, "--episodes", 1)
    assert measure(*flags, "--warmup_s", 0, "--timeout_s", 1).results()[0]["window_s"] > 2


@pytest.mark.parametrize(
    ("signum", "launcher"),
    [
        (signal.SIGINT, "local"),
        soak(signal.SIGTERM, "local"),
        soak(signal.SIGINT, "torchrun"),
        soak(signal.SIGTERM, "torchrun"),
    ],
)
def test_the_launcher_is_interrupted(signum, launcher):
    with started(launcher, *TWO_POINTS, start_new_session=True) as run:
        in_second_point(run)
        os.killpg(run.process.pid, signum)  # as a terminal does
        ends_cleanly(run, 130 if launcher == "local" else 1, f"interrupted by {signum.name}")
    assert len(run.results()) == 1 and "INCOMPLETE" in run.out


@pytest.mark.parametrize("launcher", ["local", soak("torchrun")])
def test_a_killed_launcher_leaves_nothing_and_resume_finishes(launcher, tmp_path, command):
    flags = ("--world_size", 4, "--duration_s", "0.05,2", "--warmup_s", 0, "--run_dir", "run")
    with started(launcher, *flags, "--transport", "shm") as run:
        in_second_point(run)
        run.process.kill()
        until(lambda: not run.processes(), 10)
    command("report", "run")
    assert len(run.results()) == 1 and not run.report()["complete"]
    first = (tmp_path / "run/raw/point1-repeat1.npz").read_bytes()
    resumed = launch("run", "--resume", "run")
    assert resumed.err == "point 2/2 duration_s=2\n" and resumed.report()["complete"]
    assert (tmp_path / "run/raw/point1-repeat1.npz").read_bytes() == first


@pytest.mark.parametrize(
    ("rank", "signum", "words"),
    [
        soak(3, signal.SIGKILL, "rank 3 (observer3)"),
        soak(0, signal.SIGKILL, "lost the coordinator's rank 0"),
        soak(1, signal.SIGTERM, "rank 1 (agent)"),
        soak(1, signal.SIGSTOP, "rank 1 (agent)"),
        soak(0, signal.SIGSTOP, "lost the coordinator's rank 0"),
    ],
)
def test_one_of_torchrun_s_own_ranks_fails(rank, signum, words, command):
    with started("torchrun", *TWO_POINTS) as run:
        in_second_point(run)
        (victim,) = (
            process
            for process in run.processes()
            if process.ppid() == run.process.pid and process.environ()["RANK"] == str(rank)
        )
        victim.send_signal(signum)
        until(lambda: run.errors, 10)
        ends_cleanly(run, 1, words, seconds=45)
    command("report", "run")
    assert len(run.results()) == 1


def test_a_full_disk_keeps_what_fitted_and_leaves_no_half_file(tmp_path, command):
    def shrink():
        resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))

    flags = (*QUICK, "--steps", "10,2000", "--observers", 2, "--transport", "tcp", "--warmup_s", 0)
    run = Launch(*flags, "--run_dir", "run", preexec_fn=shrink)
    ends_cleanly(run, 1, "cannot write", "point2-repeat1.npz", seconds=60)
    command("report", "run")
    assert not list(tmp_path.rglob("*.tmp")) and len(run.results()) == 1
