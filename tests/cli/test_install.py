"""The product works from an install, outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.launching import QUICK, ROOT, free_port, launch

SERVE = """
import bench
with bench.Server(config="c/best.yaml") as server:
    print(bench.__file__, server.client()([0.0] * 365).shape)
"""


@pytest.mark.soak
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_the_main_job(source):
    subprocess.run([sys.executable, "-m", "venv", "fresh"], check=True)
    commands, package = Path("fresh/bin").resolve(), f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([commands / "pip", "wheel", "--no-deps", package], check=True)
        (package,) = Path().glob("*.whl")
    subprocess.run(
        [commands / "pip", "install", "-c", ROOT / "constraints.txt", package], check=True
    )
    scenario = ("--config", "deep_cfr", "--device", "sim:rtx3090", "--observers", 2, *QUICK)
    ranks = ["--nproc-per-node", 4, "--master-port", free_port(), "-m", "bench"]
    for folder, launcher in (
        ("a", [commands / "actorbench"]),
        ("b", [commands / "torchrun", *ranks]),
    ):
        done = launch(*scenario, "--run_dir", folder, launcher=launcher)
        assert "site-packages" in done.report(folder)["model"]
        assert "RTX 3090" in Path(folder, "report.html").read_text()
    search = ("--transport", "shm", "--trials", 2, "--repeats", 2, "--run_dir", "c")
    assert launch("tune", *scenario, *search, launcher=[commands / "actorbench"]).report("c")[
        "complete"
    ]
    served = launch("-c", SERVE, launcher=[commands / "python"]).out
    assert "site-packages" in served and served.endswith("(22,)\n")
