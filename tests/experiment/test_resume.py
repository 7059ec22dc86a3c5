"""A resumed run never mixes measurements of different code, weights or commands."""

import json
from pathlib import Path

import pytest
import torch

from bench.store.folder import RunFolder
from tests.launching import QUICK, errors_in

NET = """
import torch
import layers

def make(extra, log):
    open(log, 'a').write('made')
    net = layers.build()
    net.load_state_dict(torch.load("weights/best.pt"))
    return net
"""
FLAGS = [*QUICK, "--observers", 1, "--transport", "shm", "--state_size", 4, "--run_dir", "run"]


@pytest.fixture
def project():
    Path("weights").mkdir()
    torch.save(torch.nn.Linear(4, 2).state_dict(), "weights/best.pt")
    Path("layers.py").write_text("import torch\nbuild = lambda: torch.nn.Linear(4, 2)\n")
    Path("a.log").touch()
    Path("net.py").write_text(NET)
    Path("extra.bin").write_text("read by a library in C")
    return [
        *FLAGS,
        "--model",
        "net.py:make",
        "--model_args",
        '{"extra": "extra.bin", "log": "a.log"}',
    ]


def test_a_changed_file_is_refused_and_the_same_content_is_not(measuring_command, project):
    measuring_command(*project, "--repeats", 2)
    Path("run/raw/point1-repeat2.npz").unlink()
    files = ["extra.bin", "layers.py", "net.py", "weights/best.pt"]
    assert sorted(json.loads(Path("run/run.json").read_text())["files"]) == files
    for name in files:
        saved = Path(name).read_bytes()
        Path(name).write_bytes(saved + b" ")
        (error,) = errors_in(measuring_command("run", "--resume", "run", code=2).err)
        assert error.startswith(f"error: {name} changed since run was begun")
        Path(name).write_bytes(saved)
    report = json.loads(measuring_command("run", "--resume", "run", "--json").out)
    assert report["complete"] and not report["cautions"]


def test_a_file_that_changes_during_a_sweep_is_named_in_the_report(measuring_command):
    Path("w.py").write_text(
        "def play(infer, *, rank, seed):\n"
        "    with open(__file__, 'a') as own:\n"
        "        own.write('#')\n"
        "    while True:\n"
        "        infer([0] * 4)\n"
    )
    measuring_command(*FLAGS, "--worker", "w.py:play")
    assert "WARNING: w.py changed while the run" in measuring_command("report", "run").out


def test_another_number_of_gpus_is_refused(measuring_command):
    measuring_command(*FLAGS)
    header = Path("run/run.json")
    header.write_text(json.dumps(json.loads(header.read_text()) | {"gpus": 1}))
    assert "GPUs 1, but here it is 0" in measuring_command("run", "--resume", "run", code=2).err


def test_every_report_says_that_two_releases_measured_the_run(measuring_command, virtual):
    measuring_command(*FLAGS, "--seed", "0,1")
    header = json.loads(Path("run/run.json").read_text())
    header["versions"]["actorbench"] = "0.2.0"
    Path("run/run.json").write_text(json.dumps(header))
    assert "0.2.0" not in measuring_command("run", "--resume", "run").err  # nothing was missing
    Path("run/raw/point2-repeat1.npz").unlink()
    measuring_command("run", "--resume", "run")
    assert "WARNING: actorbench 0.2.0 began this run" in measuring_command("report", "run").out
    measuring_command(*FLAGS[:-1], "other", "--seed", "0,1")
    assert "NEW: actorbench 0.2.0 began" in measuring_command("compare", "other", "run", code=3).out


def test_a_folder_in_use_is_refused_and_drafts_are_removed(measuring_command):
    measuring_command(*FLAGS)
    other = RunFolder(Path("run"))
    other.lock()
    assert "run is in use" in measuring_command("run", "--resume", "run", code=2).err
    other.unlock()
    Path("run/raw/.point1-repeat1.npz.123.tmp").touch()
    measuring_command("run", "--resume", "run")
    assert not list(Path("run").rglob("*.tmp"))


def test_resuming_is_suggested_only_where_it_can_help(measuring_command):
    measuring_command(*FLAGS)
    assert "--resume" not in measuring_command(*FLAGS, code=2).err  # it is complete
    Path("run/report.json").unlink()
    Path("run/raw/point1-repeat1.npz").unlink()
    assert "`run --resume run`" in measuring_command(*FLAGS, code=2).err

    Path("w.py").write_text("def play(infer, *, rank, seed):\n    raise KeyError('mine')\n")
    broken = [*FLAGS, "--worker", "w.py:play", "--run_dir", "broken"]
    for shown in (measuring_command(*broken, code=1), measuring_command("report", "broken")):
        assert "observer2 raised KeyError" in " ".join(shown.out.split())
        assert "--resume" not in shown.out
    assert "--resume" not in measuring_command(*broken, code=2).err
