"""The manual is true: its commands and code run, and its tables match the code."""

import contextlib
import re
import shlex
import sys
from pathlib import Path

import pytest

from bench.analysis import findings
from bench.plan.settings import SETTINGS
from tests.launching import LOCAL, ROOT, Launch, free_port
from tests.serve.serving import Serving

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
SHORT = "--duration_s 0.02 --warmup_s 0 --observers 1 --repeats 1"
SHORTER = {"report": "", "compare": "", "forward": "--batch_sizes 1,2", "check": "answers"}
SHORTER |= {
    "--resume": "",
    "--starved": "--duration_s 1 --trials 1",
    "robots": "--duration_s 2 --in_flight 8",
}
SHORTER["tune"] = f"{SHORT} --trials 1 --in_flight 1"
SHORTER["--target"] = "--duration_s 0.2 --observers 1"
# What a page takes to be running already.
TARGETS = {"compare-servers": "--model examples/robots.py:policy --name policy"}
QUICK_PAGES = ("README", "serve")


def shortened(line):
    # So short a run cannot be held to a budget.
    line = re.sub(r"--(world_size|observers|p95_ms) \S+", "", line)
    command, pipe, rest = line.partition("|")
    more = next((flags for word, flags in SHORTER.items() if word in shlex.split(line)), SHORT)
    return f"{command} {more} {pipe}{rest}"


def run_line(line, measuring_command):
    code = 3 if " compare " in line else 0  # with one repeat, a comparison is inconclusive
    if line.startswith("actorbench") and "|" not in line:
        measuring_command(*shlex.split(shortened(line))[1:], code=code)
        return
    torchrun = f"{sys.executable} -m torch.distributed.run --master-port {free_port()}"
    line = line if line.startswith("curl") else shortened(line)
    line = re.sub(
        r"^torchrun .* (launch.py|-m bench)", f"{torchrun} --nproc-per-node 3 -m bench", line
    )
    line = re.sub(r"^(actorbench|python launch.py)", shlex.join(LOCAL), line)
    line = re.sub(r"^curl", "curl --fail --noproxy '*'", line)
    Launch(line, launcher=["bash", "-o", "pipefail", "-c"]).finish(code)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=() if page.stem in QUICK_PAGES else pytest.mark.soak)
        for page in PAGES
        if re.search("```(sh|python)", page.read_text())
    ],
)
def test_the_commands_and_code_run(page, measuring_command):
    port = free_port()
    Path("examples").symlink_to(ROOT / "examples")
    with contextlib.ExitStack() as servers:

        def serve(flags):
            servers.enter_context(Serving(*shlex.split(flags), address=f"127.0.0.1:{port}"))

        if page.stem in TARGETS:
            serve(TARGETS[page.stem])
        text = page.read_text().replace(":8000", f":{port}")
        for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.S):
            if named := re.match(r"# (\w+\.(py|yaml))\n", block):
                Path(named[1]).write_text(block)
            elif language == "python":
                Launch("-c", block, launcher=[sys.executable]).finish()
            elif language == "sh":
                for line in block.splitlines():
                    if line.startswith("actorbench serve"):
                        serve(line.removeprefix("actorbench serve"))
                    else:
                        run_line(line, measuring_command)


def test_no_block_of_commands_escapes_that():
    """The one exception holds `make run`, which the install's tests run, and `make test`."""
    blocks = [found for page in PAGES for found in re.findall(r"```(\w+)\n(\S*)", page.read_text())]
    assert [each for each in blocks if each[0] not in ("sh", "python", "text", "yaml")] == [
        ("bash", "make")
    ]


def test_the_settings_page_matches_the_table():
    text = (ROOT / "docs/settings.md").read_text()
    rows = re.findall(r"^\| `--(\w+)` \| (.*?) \| (.*) \|$", text, re.M)
    assert rows == [(each.name, each.shown, each.help) for each in SETTINGS.values()]


def test_every_finding_is_explained():
    folder = Path(findings.__file__).parent
    source = "".join(path.read_text() for path in folder.glob("*.py"))
    codes = set(re.findall(r'(?:Finding|with_remedy|_with_more_observers)\(\s*"(\w+)",', source))
    assert len(codes) == 43
    assert codes <= set(re.findall(r"`(\w+)`", (ROOT / "docs/numbers.md").read_text()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
