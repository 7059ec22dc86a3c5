"""Users' names stay text, on a terminal and in a spreadsheet."""

import csv
import json
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest

from bench import timeline
from bench.experiment.progress import Progress
from bench.plan.sweep import make_plan
from bench.store.folder import GroupId
from tests.launching import ROOT

ODD = "a\x1b[2J\x07\x7f\x9b\u202e\u2066é"
SHOWN = r"a\u001b[2J\u0007\u007f\u009b\u202e\u2066é"


def is_plain(text):
    return not any(unicodedata.category(c) in ("Cc", "Cf") for c in set(text) - set("\n\t"))


def test_a_recording_s_names_are_escaped_and_its_json_is_exact(command):
    timeline.start(ODD, ODD)
    for name in (ODD, "two\nlines\r", "plain"):
        with timeline.span(name, iteration=ODD, **{ODD: ODD}), timeline.request(ODD):
            pass
    timeline.stop()
    out, events = (command("report", ODD, *form).out for form in ([], ["--events"]))
    assert is_plain(out + events) and f"JSON:   {SHOWN}/report.json" in out
    assert f'\t{SHOWN}\t{SHOWN}\t{SHOWN}\t{SHOWN}="{SHOWN}" ' in events
    table = out.partition("Durations\n")[2].partition("\n\n")[0].splitlines()
    assert len(table) == 5 and len(set(map(len, table))) == 1
    exact = command("report", ODD, "--json").out
    assert is_plain(exact) and json.loads(exact)["recordings"][0]["name"] == ODD


def test_kernels_models_and_errors_are_escaped(command, monkeypatch):
    monkeypatch.setattr("bench.cli.report.SLOW_BYTES", 0)
    kernel = {"ph": "X", "cat": "kernel", "name": "k\x1b[0m", "pid": 0, "ts": 0, "dur": 5}
    Path(f"{ODD}.json").write_text(json.dumps([kernel]))
    done = command("report", f"{ODD}.json")
    assert is_plain(done.out + done.err) and r"k\u001b" in done.out and SHOWN in done.err
    assert f"error: {SHOWN} is no folder or file\n" in command("report", ODD, code=2).err

    path = shutil.copytree(ROOT / "tests/samples/format1/run", Path("run")) / "run.json"
    header = json.loads(path.read_text())
    header["points"][0]["model"], header["swept"] = f"{ODD}.py:net", ["model"]
    path.write_text(json.dumps(header))
    for out in (
        command("report", "run", "--csv").out,
        command("compare", "run", "run", "--markdown", code=3).out,
    ):
        assert is_plain(out) and SHOWN in out


@pytest.mark.parametrize("has_bar", [False, True])
def test_progress_is_escaped(has_bar, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: has_bar)
    progress = Progress()
    progress.expect(1)
    progress.starting(make_plan({}), GroupId(0, 0), "t\x1b\n.")
    progress.warn(ODD)
    progress.close()
    err = capsys.readouterr().err.replace("\r", "")  # which redraws the bar
    assert is_plain(err) and r"t\u001b\u000a." in err and f"warning: {SHOWN}" in err


CELLS = {
    "=1+1": "'=1+1",
    " +cmd": "'+cmd",
    "-x": "'-x",
    "@SUM(A1)": "'@SUM(A1)",
    "1-2": "'1-2",
    "007": "'007",
    "'a": "''a",
    '"a" b': '\'"a" b',
    '"open': r"\u0022open",
    '5" disk': r"'5\u0022 disk",
    "a\tb": "a b",
    "-3": "-3",
    "step": "step",
}


def test_events_stay_text_in_a_spreadsheet(command):
    value = ['say "', "\\", '\\"']
    timeline.start("=p", "tl")
    for name in CELLS:
        timeline.mark(name, iteration=name)
    timeline.mark("last", **{'="': value})
    timeline.stop()
    out = command("report", "tl", "--events").out
    _, *rows, last = csv.reader(out.splitlines(), delimiter="\t")
    assert [row[1:] for row in rows] == [["'=p", cell, cell, ""] for cell in CELLS.values()]
    name, _, text = last[4].rpartition("=")
    assert name == r"'=\u0022" and json.loads(text) == value and text.count('"') == 6
