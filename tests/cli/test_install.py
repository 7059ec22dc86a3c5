"""The product works from an install, outside the checkout."""

import ast
import configparser
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

from tests.launching import QUICK, ROOT, free_port, launch

SERVE = """
import bench
with bench.Server(config="c/best.yaml") as server:
    print(bench.__file__, server.client()([0.0] * 365).shape)
"""


def test_every_import_is_declared():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    extras = config["options.extras_require"]
    declared = [
        config["options"]["install_requires"],
        *(extras[n] for n in extras.keys() - {"dev", "soak"}),
    ]
    declared = {
        name.lower().replace("_", "-") for name in re.findall(r"^[\w-]+", "\n".join(declared), re.M)
    }
    nodes = [
        node
        for path in (ROOT / "bench").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
    ]
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {
        alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names
    }
    modules = {name.partition(".")[0] for name in imported} - {"bench", *sys.stdlib_module_names}
    providers = packages_distributions()
    for module in modules:
        assert declared & {
            name.lower().replace("_", "-") for name in providers.get(module, [module])
        }, module


@pytest.mark.parametrize("words", [["serve"], ["--target", "ws://127.0.0.1:1"]])
def test_a_missing_extra_gets_the_command_that_installs_it(words, measuring_command, monkeypatch):
    monkeypatch.setitem(sys.modules, "httptools", None)
    assert measuring_command(*words, code=2).err.endswith(
        "the extra `web`: pip install httptools\n"
    )


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_the_readme_s_first_command_runs_in_a_fresh_clone():
    subprocess.run(["git", "clone", "--quiet", ROOT, "clone"], check=True)
    command = re.search(r"^make run .*", (ROOT / "README.md").read_text(), re.M)[0]
    done = subprocess.run(
        command, shell=True, cwd="clone", check=True, capture_output=True, text=True
    )
    assert "Best: point" in done.stdout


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
    assert list(Path("fresh").glob("lib/*/site-packages/bench/py.typed"))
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
