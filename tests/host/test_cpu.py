import subprocess
import sys
from pathlib import Path

import pytest

from bench.host.cpu_time import ChildrenTime
from bench.host.machine import cgroup_quota, usable_memory

BURN = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, 1.5),
        ("0::/", {"cpu.max": "max 100000"}, float("inf")),
        ("0::/job/step", {"job/cpu.max": "200000 100000", "job/step/cpu.max": "max 100000"}, 2),
        (
            "4:cpu,cpuacct:/elsewhere",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        (
            "4:cpu:/",
            {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"},
            float("inf"),
        ),
    ],
)
def test_quotas_of_both_cgroup_versions(groups, files, cores):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{k}": v for k, v in files.items()}
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text + "\n")
    assert cgroup_quota(Path()) == cores


@pytest.mark.parametrize("name", ["job/memory.max", "memory/job/memory.limit_in_bytes"])
def test_memory_limits_of_both_cgroup_versions(name):
    files = {"proc/self/cgroup": "0::/job/step", f"sys/fs/cgroup/{name}": "4096"}
    for path, text in (files | {"sys/fs/cgroup/memory.max": "max"}).items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text + "\n")
    assert usable_memory(Path()) == 4096


def test_a_child_counts_while_it_lives_and_once_after_it_has_ended():
    before = ChildrenTime().used_ns()
    with subprocess.Popen([sys.executable, "-c", BURN], stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        children = ChildrenTime()
        alive = children.used_ns() - before
        child.communicate(b"\n")
    assert 0.25e9 < alive <= children.used_ns() - before + 0.03e9 < 0.58e9
