"""The manual is true: its commands and code run, and its tables match the code."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from bench.analysis import findings
from bench.plan.settings import SETTINGS
from tests.launching import LOCAL, ROOT, Launch, free_port

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SHORT = "--duration_s 0.02 --warmup_s 0 --observers 1 --repeats 1"
SHORTER = {"report": "", "compare": "", "forward": "--batch_sizes 1,2"}
SHORTER["tune"] = f"{SHORT} --trials 1 --in_flight 1"


def shortened(line):
    # So short a run cannot be held to a budget.
    line = re.sub(r"--(world_size|observers|p95_ms) \S+", "", line)
    command, pipe, rest = line.partition("|")
    kind = next((word for word in shlex.split(line) if word in SHORTER), None)
    more = "" if "--resume" in line else SHORTER.get(kind, SHORT)
    return f"{command} {more} {pipe}{rest}"


def run_line(line, measuring_command):
    code = 3 if " compare " in line else 0  # with one repeat, a comparison is inconclusive
    if line.startswith("actorbench") and "|" not in line:
        measuring_command(*shlex.split(line)[1:], code=code)
        return
    torchrun = f"{sys.executable} -m torch.distributed.run --master-port {free_port()}"
    line = re.sub(
        r"^torchrun .* launch.py", f"{torchrun} --nproc-per-node 3 {ROOT}/launch.py", line
    )
    line = re.sub(r"^(actorbench|python launch.py)", shlex.join(LOCAL), line)
    Launch(line, launcher=["bash", "-o", "pipefail", "-c"]).finish(code)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("pages", "with_torchrun", "fewest"),
    [(PAGES[:1], False, 8), pytest.param(PAGES, True, 34, marks=pytest.mark.soak)],
    ids=["README", "docs"],
)
def test_the_commands_and_code_run(
    pages, with_torchrun, fewest, tmp_path, monkeypatch, measuring_command
):
    ran = 0
    for page in pages:
        (tmp_path / page.stem).mkdir()
        monkeypatch.chdir(tmp_path / page.stem)
        for language, block in re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S):
            if named := re.match(r"# (\w+\.(py|yaml))\n", block):
                Path(named[1]).write_text(block)
            elif language == "python":
                Launch("-c", block, launcher=[sys.executable]).finish()
                ran += 1
            elif language == "sh":
                for line in block.splitlines():
                    if with_torchrun or not line.startswith("torchrun"):  # it is slow to start
                        run_line(shortened(line), measuring_command)
                        ran += 1
    assert ran >= fewest


def test_the_settings_page_matches_the_table():
    text = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `--(\w+)` \| (.*?) \| (.*) \|$", text, re.M)
    assert rows == [(each.name, each.shown, each.help) for each in SETTINGS.values()]


def test_every_finding_is_explained():
    folder = Path(findings.__file__).parent
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    codes = set(re.findall(r'(?:Finding|with_remedy)\(\s*"(\w+)",', source))
    assert len(codes) == 35
    assert codes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/numbers.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
