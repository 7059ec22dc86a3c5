import csv
import io
import json
import shutil
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from perfetto_check import browser_page

from bench import timeline
from bench.analysis.load import load_report
from bench.errors import RunFailed
from bench.output.publish import render_text, write_files
from bench.output.spreadsheet import render_csv
from bench.output.trace_events import lanes
from bench.store.files import write_atomically
from tests.launching import ROOT, need

HOSTILE = "=</text><script>window.hacked=1</script>$^$é.py:net"


def sweep_of(count):
    """The sample's first point, many times over and under odd names."""
    folder = shutil.copytree(ROOT / "tests/samples/format1/run", Path("run"))
    header = json.loads((folder / "run.json").read_text())
    first = header["points"][0] | {"state_size": "10-20-10"}
    header["points"] = [
        first | {"seed": n // 2, "model": f"{HOSTILE}{n % 2}"} for n in range(count)
    ]
    header["swept"] = ["model", "seed"] if count > 1 else []
    header["options"] |= {"profile": False, "repeats": 1}
    (folder / "run.json").write_text(json.dumps(header))
    (folder / "raw/point2-profile.npz").unlink()
    for number in range(2, count + 1):
        shutil.copy(folder / "raw/point1-repeat1.npz", folder / f"raw/point{number}-repeat1.npz")
    return load_report(folder)


@pytest.mark.parametrize("count", [1, 50])
def test_the_page_opens_offline_and_escapes_users_text(count):
    need(shutil.which("chromium"), "chromium")
    report = sweep_of(count)
    write_files(report, Path("run"))
    with browser_page(60) as page:
        fetched, errors = [], []
        page.on("request", lambda request: fetched.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(Path("run/report.html").resolve().as_uri())
        assert len(fetched) == 1 and not errors and page.evaluate("window.hacked") is None
        assert HOSTILE in page.inner_text("body") and page.inner_text("h2") == "Findings"
        assert page.locator("figure > svg").count() == (6 if count == 1 else 9)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    text = render_text(report)
    assert max(map(len, text.splitlines())) <= 100 and text.count("- short_run") == 1


def test_text_stays_text_in_a_spreadsheet():
    report = sweep_of(2)
    rows = list(csv.DictReader(io.StringIO(render_csv(report))))
    assert [row["model"] for row in rows] == [f"'{HOSTILE}{n}" for n in (0, 1)]
    assert rows[0]["state_size"] == "'10-20-10" and rows[0]["rate"] == ""
    assert float(rows[1]["requests_per_s"]) == report.results[1].requests_per_s


@given(st.lists(st.tuples(st.integers(0, 20), st.integers(0, 20)).map(sorted)))
def test_slices_of_one_lane_never_cross(spans):
    placed = list(zip(spans, lanes([s for s, _ in spans], [e for _, e in spans])))
    for (start, end), lane in placed:
        assert not any(start < s < end < e for (s, e), other in placed if other == lane)


def test_a_failed_write_leaves_the_old_file():
    def parts():
        yield "half"
        raise OSError(28, "No space left on device")

    Path("out").write_text("whole")
    with pytest.raises(RunFailed, match="No space left"):
        write_atomically(Path("out"), parts())
    assert [path.read_text() for path in Path().iterdir()] == ["whole"]


def test_batches_without_keys_have_a_page(command):
    timeline.start("server", "tl")
    for _ in range(3):
        with timeline.batch([]):
            time.sleep(0.001)
    timeline.stop()
    assert "count as empty" in " ".join(command("report", "tl").out.split())
    assert Path("tl/report.html").exists()
