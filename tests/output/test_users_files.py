"""No output replaces what is the user's, and every printed path holds what it is said to."""

import json
import os
import shutil
from pathlib import Path

import pytest

import bench
from bench.plan.curve import read_curve
from bench.store import outputs
from tests.launching import QUICK, ROOT, written

SAMPLES = ROOT / "tests/samples"
PAGE = '<!doctype html>\n<html lang="en">\n<title>actorbench report </title>'
KINDS = {
    "file": lambda path: path.write_text('{\n "format": 1,\n "benchmark_results": []\n}'),
    "trace": lambda path: path.write_text(outputs.TRACE_STARTS + '{"by":"me"},"traceEvents":[]}'),
    "empty": Path.touch,
    "folder": Path.mkdir,
    "pipe": os.mkfifo,
    "link": lambda path: path.symlink_to(shutil.copy(ROOT / "reports/example" / path.name, "..")),
    "dangling link": lambda path: path.symlink_to("nowhere"),
}


@pytest.fixture(autouse=True)
def quick_page(monkeypatch):
    monkeypatch.setattr("bench.output.publish.render_html", lambda report: PAGE)


def copy_of(kind):
    folder = shutil.copytree(SAMPLES / "format1" / kind, Path("d"))
    (folder / "report.json").unlink()
    return folder


def identity(path):
    status = path.lstat()
    return status.st_ino, status.st_mtime_ns


def test_what_the_releases_wrote_is_ours():
    assert all(map(outputs.is_report, SAMPLES.glob("*/*/report.json")))
    for name, is_ours in outputs.REPORT_FILES.items():
        found = [path.name for path in (ROOT / "reports/example").iterdir() if is_ours(path)]
        assert found == [name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", outputs.REPORT_FILES)
def test_anything_else_of_that_name_moves_the_outputs_below(name, kind):
    Path("d").mkdir()
    KINDS[kind](Path("d", name))
    paths = outputs.place(Path("d"), outputs.REPORT_FILES)
    assert paths == {each: Path("d/report", each) for each in outputs.REPORT_FILES}


@pytest.mark.parametrize("kind", ["run", "recording", "compare", "forward"])
def test_report_writes_beside_a_foreign_file_and_says_where(kind, command):
    folder = copy_of(kind)
    (folder / "report.json").write_text("mine")
    (folder / "report").write_text("mine too")
    assert "JSON:   d/report-2/report.json\n" in command("report", "d").out
    done = command("report", "d", "--json")
    assert json.loads(done.out) == written("d/report-2") and not Path("d/report-3").exists()
    assert "d/report.json is left alone" in done.err and "is d/report-2/report.json" in done.err
    assert [(folder / n).read_text() for n in ("report.json", "report")] == ["mine", "mine too"]

    assert not command("report", "d", "--output_file_path", "d/report.json").err
    assert written("d") == written("d/report-2")


def test_an_earlier_output_is_renewed_where_it_lies(command):
    folder = copy_of("run")
    shutil.copy(ROOT / "reports/example/report.json", folder)
    (folder / "report.html").write_text("mine")
    out = command("report", "d").out
    assert "JSON:   d/report.json\nReport: d/report/report.html\n" in out
    assert written("d") == bench.load("d") and (folder / "report.html").read_text() == "mine"


def test_a_profile_s_folder_gives_way_to_a_file(command):
    Path("p.json").write_text('[{"ph": "X", "cat": "kernel", "ts": 0, "dur": 5}]')
    Path("reports").mkdir()
    Path("reports/profile-p").touch()
    assert "reports/profile-p-2/report.json" in command("report", "p.json").out
    assert written("reports/profile-p-2")["profiler_traces"]


def test_the_default_copy_gives_way_also_on_resuming(measuring_command):
    mine = Path("benchmark_report.json")
    mine.mkdir()
    out = measuring_command(*QUICK, "--observers", 1, "--transport", "shm", "--run_dir", "d").out
    assert f"JSON:   d/report.json and report/{mine}\n" in out
    mine.rmdir()
    mine.write_text("mine")
    assert f" and report/{mine}\n" in measuring_command("run", "--resume", "d").out
    assert mine.read_text() == "mine" and json.loads(Path("report", mine).read_text())["complete"]
    measuring_command("run", "--resume", "d", "--output_file_path", mine)
    assert json.loads(mine.read_text()) == written("d")


def test_a_curve_is_never_replaced(command):
    curve = copy_of("forward") / "curve.yaml"
    of_0_1_0 = (
        "name: AMD EPYC, mlp on float32[10, 20, 10], fp32\nforward_us:\n  1: 104.63\n  4: 127.22\n"
    )
    curve.write_text(of_0_1_0)
    assert "sim:d/curve.yaml replays it" in command("report", "d").out
    curve.write_text(of_0_1_0.replace("127.22", "50"))
    assert "sim:d/report/curve.yaml replays it" in command("report", "d").out
    assert read_curve("d/curve.yaml").forward_us == [104.63, 50]
    assert read_curve("d/report/curve.yaml").forward_us == [104.63, 127.22]


def test_a_best_yaml_is_left_alone_and_named_only_while_it_is_the_best(command):
    best = copy_of("tune") / "best.yaml"
    released = (SAMPLES / "best-0.2.0.yaml").read_text()
    best.write_text(f"# my note\n{released}")
    before, done = identity(best), command("report", "d")
    assert identity(best) == before and not done.err
    assert "--config d/best.yaml repeats" in done.out and 'config="d/best.yaml"' in done.out

    best.write_text(released.replace("seed: 0", "seed: 7"))
    before, done = identity(best), command("report", "d")
    assert identity(best) == before and "d/best.yaml is left alone" in done.err
    assert "--config d/report/best.yaml repeats" in done.out and "d/best.yaml" not in done.out
    assert "config=" not in written("d")["tune"]["server_lines"]
    assert "seed: 0" in Path("d/report/best.yaml").read_text()


@pytest.mark.parametrize("edit", [None, ("seed: 0", "seed: 7"), ("seed: 0", "# why\nseed: 0")])
def test_the_best_so_far_gives_way_to_the_best_unless_it_was_edited(edit, command):
    folder = copy_of("tune")
    best, finished = folder / "best.yaml", (folder / "run.json").read_text()
    (folder / "run.json").write_text(finished.replace('_finished": true', '_finished": false'))
    (folder / "raw/point2-repeat1.npz").rename("later.npz")
    command("report", "d")
    so_far = best.read_text().replace(*edit or ("", ""))
    best.write_text(so_far)
    (folder / "run.json").write_text(finished)
    Path("later.npz").rename(folder / "raw/point2-repeat1.npz")
    final = Path("d/report/best.yaml") if edit else best
    assert f"--config {final} repeats" in command("report", "d").out
    assert "did not finish" in so_far and "did not finish" not in final.read_text()
    assert (best.read_text() == so_far) == bool(edit)
