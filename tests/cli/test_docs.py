"""The manual is true: its commands and code run, and its tables match the code."""

import re
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bench.analysis import findings
from bench.plan.settings import SETTINGS
from tests.launching import LOCAL, ROOT, Launch, free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = "--duration_s 0.02 --warmup_s 0 --observers 1 --repeats 1"
SHORTER = {"report": "", "compare": "", "forward": "--batch_sizes 1,2"}


def shortened(line):
    line = re.sub(r"--(world_size|observers) \S+", "", line)
    command, pipe, rest = line.partition("|")
    own = f"torchrun --nproc-per-node 3 --master-port {free_port()} {ROOT}/launch.py"
    command = re.sub(
        r"^torchrun .* launch.py", f"{sys.executable} -m torch.distributed.{own[5:]}", command
    )
    command = re.sub(r"^(actorbench|python launch.py)", shlex.join(LOCAL), command)
    kind = next((word for word in shlex.split(line) if word in SHORTER), None)
    more = "" if "--resume" in line else SHORTER.get(kind, SHORT)
    return f"{command} {more} {pipe}{rest}"


def run_page(page, folder):
    folder.mkdir()
    ran = 0
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S):
        if named := re.match(r"# (\w+\.(py|yaml))\n", block):
            (folder / named[1]).write_text(block)
        elif language == "python":
            Launch("-c", block, launcher=[sys.executable], cwd=folder).finish()
            ran += 1
        elif language == "sh":
            for line in block.splitlines():
                # With one repeat, a comparison is inconclusive.
                bash = ["bash", "-o", "pipefail", "-c"]
                Launch(shortened(line), launcher=bash, cwd=folder).finish(3 * (" compare " in line))
                ran += 1
    return ran


@pytest.mark.timeout(300)
def test_the_commands_and_code_run(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        assert sum(pool.map(lambda page: run_page(page, tmp_path / page.stem), PAGES)) >= 20


def test_the_settings_page_matches_the_table():
    text = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `--(\w+)` \| (.*?) \| (.*) \|$", text, re.M)
    assert rows == [(each.name, each.shown, each.help) for each in SETTINGS.values()]


def test_every_finding_is_explained():
    folder = Path(findings.__file__).parent
    source = (folder / "catalogue.py").read_text() + (folder / "bottleneck.py").read_text()
    codes = set(re.findall(r'return "(\w+)", \(', source))
    assert len(codes) == 14
    assert codes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/numbers.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
