"""What a release wrote opens in every later one. Never rewrite the samples; add new ones."""

import contextlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bench
from bench.analysis.load import load, load_report
from bench.errors import BadInput, Damaged
from bench.experiment import resume
from bench.host import machine
from bench.output.publish import render_text, write_files
from bench.output.report_json import render_json
from bench.store import tables
from bench.store.folder import RunFolder
from tests.launching import ROOT, codes, written

SAMPLES = ROOT / "tests" / "samples"
FUZZ = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=150)


def holds(found, expected):
    """Later releases may add keys."""
    if isinstance(expected, dict):
        return all(key in found and holds(found[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(holds, found, expected))
    return found == pytest.approx(expected)


def without_prose(value):
    if isinstance(value, list):
        return [without_prose(item) for item in value]
    if not isinstance(value, dict):
        return value
    prose = ("text", "why", "assumed", "caution", "not_measured", "findings", "notes")
    prose += ("cautions", "server_lines", "emulated")
    changing = (*prose, "run_dir", "started")
    return {key: without_prose(item) for key, item in value.items() if key not in changing}


def add_the_last_train(saved):
    """That sample's window ended with the last reply. Now it ends with the `train` that follows."""
    added_s = 0.002055427
    kept = saved["window_s"] / (saved["window_s"] + added_s)
    saved["window_s"] += added_s
    (agent,), (train,) = saved["per_agent"], saved["idle_spans"]
    for figures in (saved, agent):
        for shares in (figures["agent_time"], figures["no_requests_while"]):
            shares |= {name: share * kept for name, share in shares.items()}
        figures["agent_time"]["host"] += 1 - kept
        figures["states_per_s"] *= kept
    saved["requests_per_s"] *= kept
    train["share"] = train["share"] * kept + 1 - kept
    saved["quarters_per_s"] = [replies * 4 / saved["window_s"] for replies in (1, 2, 2, 1)]


@pytest.mark.parametrize(
    "sample", sorted(SAMPLES.glob("*/*")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_every_sample_opens_whole(sample):
    shutil.copytree(sample, "copy")
    expected = without_prose(json.loads((sample / "report.json").read_text()))
    if sample == SAMPLES / "format1/recording":
        add_the_last_train(*expected["benchmark_results"])
    report = load([Path("copy")])
    assert write_files(report, Path("copy")) and render_text(report)
    assert holds(written("copy"), expected)
    before, after = (
        each.get("benchmark_results", []) for each in (written(sample), written("copy"))
    )
    assert list(map(codes, after)) == list(map(codes, before))


def spoil(path, data):
    """Give one value, anywhere in a JSON file, another type or size."""
    node = content = json.loads(path.read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 0, 3, 1e99, "", "x", [], {}, [[]]]))
    path.write_text(json.dumps(content))


def fresh(kind):
    shutil.rmtree("copy", ignore_errors=True)
    folder = "format2" if kind == "server" else "format1"
    return shutil.copytree(SAMPLES / folder / kind, Path("copy"))


def test_a_newer_format_and_a_cut_file_are_named():
    header = fresh("run") / "run.json"
    header.write_text(header.read_text().replace('"format": 1', '"format": 2'))
    with pytest.raises(BadInput, match="format 2, newer"):
        bench.load("copy")
    raw = fresh("run") / "raw/point1-repeat1.npz"
    raw.write_bytes(raw.read_bytes()[:-100])
    with pytest.raises(BadInput, match=r"point1-repeat1\.npz is damaged"):
        bench.load("copy")


@FUZZ
@given(st.sampled_from(["run", "recording", "killed_recording", "forward", "server"]), st.data())
def test_damaged_bytes_give_a_report_or_a_clear_error(kind, data):
    paths = [path for path in fresh(kind).rglob("*.*") if path.name != "report.json"]
    path = data.draw(st.sampled_from(sorted(paths)))
    content = path.read_bytes()
    at, cut = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 9, 10**6]))
    path.write_bytes(content[:at] + data.draw(st.binary(max_size=3)) + content[at + cut :])
    with contextlib.suppress(BadInput):
        assert render_text(load([Path("copy")]))


@FUZZ
@given(st.sampled_from(["run", "advise", "forward", "compare", "tune"]), st.data())
def test_a_wrong_value_in_the_header_gives_a_report_or_a_clear_error(kind, data):
    spoil(fresh(kind) / "run.json", data)
    with contextlib.suppress(BadInput):
        report = load_report(Path("copy"))
        assert render_text(report) and render_json(report)


@FUZZ
@given(st.sampled_from(["old", "new"]), st.data())
def test_a_wrong_value_in_a_compared_report_gives_a_verdict_or_a_clear_error(side, data):
    spoil(fresh("compare") / f"raw/{side}.json", data)
    with contextlib.suppress(BadInput):
        report = load_report(Path("copy"))
        assert render_text(report) and render_json(report)


def test_a_bug_in_the_analysis_is_shown_as_ours(monkeypatch, command):
    def buggy(*args):
        raise KeyError("a slip")

    monkeypatch.setattr("bench.analysis.metrics.summary.find_transit", buggy)
    for kind in ("run", "recording"):
        with pytest.raises(KeyError):
            bench.load(fresh(kind))
        err = command("report", "copy", code=1).err
        assert "error: a bug in actorbench" in err and "a slip" in err and "damaged" not in err


def test_a_run_and_a_comparison_from_before_a_setting_existed_take_its_default(command):
    def forget_threads(path):
        content = json.loads(path.read_text())
        for point in content.get("points", [content]):
            del point["threads"]
        path.write_text(json.dumps(content))

    forget_threads(fresh("run") / "run.json")
    assert bench.load("copy")["threads"] == 1
    forget_threads(fresh("compare") / "raw/old.json")
    assert bench.load("copy")["verdict"] == "inconclusive"
    command("compare", "copy/raw/old.json", "copy/raw/new.json", code=3)


def test_a_run_from_before_a_column_existed_takes_its_default(monkeypatch):
    expected = bench.load(fresh("run"))
    monkeypatch.setitem(tables.COLUMNS, "batches", ("added", *tables.BATCHES))
    with pytest.raises(Damaged, match="lacks the column `added`"):
        bench.load("copy")
    monkeypatch.setitem(tables.DEFAULTS, ("batches", "added"), 7)
    assert bench.load("copy") == expected
    assert np.all(RunFolder(Path("copy")).load(0, 0).tables["agent/batches"]["added"] == 7)


def test_graph_rows_count_as_left_out_only_where_advise_could_not_say():
    path = fresh("advise") / "run.json"
    header = json.loads(path.read_text())
    header["points"].append(header["points"][-1] | {"cuda_graphs": True})
    path.write_text(json.dumps(header))
    assert bench.load("copy")["complete"]
    for left_out in ([], [7]):
        path.write_text(json.dumps(header | {"left_out": left_out}))
        assert bench.load("copy")["complete"] == bool(left_out)


def test_an_unfinished_run_of_0_1_0_opens_and_compares_but_is_not_resumed(supervisor, command):
    fresh("run")
    assert "1 repeat(s)" in command("compare", SAMPLES / "format1/run", "copy", code=3).out
    Path("copy/raw/point2-repeat1.npz").unlink()
    assert not bench.load("copy")["complete"]
    with pytest.raises(BadInput, match=r"actorbench 0\.1\.0, .* cannot be resumed; start a new"):
        resume.begin(supervisor, Path("copy"), {})
    command("report", "copy")


def test_an_unfinished_run_of_0_2_0_is_resumed(supervisor, virtual):
    shutil.copytree(SAMPLES / "0.2.0/run", "copy")
    path, here = Path("copy/run.json"), machine.describe()
    header = json.loads(path.read_text())
    header["machine"] |= {"cpu": here.cpu, "cores": here.cores}
    header["versions"]["torch"] = str(torch.__version__)
    path.write_text(json.dumps(header))
    Path("copy/raw/point2-repeat1.npz").unlink()
    assert not bench.load("copy")["complete"]
    resume.script(resume.begin(supervisor, Path("copy"), {}))
    assert bench.load("copy")["complete"]
