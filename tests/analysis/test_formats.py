"""What a release wrote opens in every later one. Never rewrite the samples; add new ones."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import bench
from bench.analysis.load import load_report
from bench.cli.report import read
from bench.errors import BadInput
from bench.output.publish import render_json, render_text, write_files
from tests.launching import ROOT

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
    prose = ("text", "why", "assumed", "not_measured", "findings", "notes", "run_dir", "started")
    return {key: without_prose(item) for key, item in value.items() if key not in prose}


@pytest.mark.parametrize(
    "sample", sorted(SAMPLES.glob("*/*")), ids=lambda p: f"{p.parent.name}-{p.name}"
)
def test_every_sample_opens_whole(sample):
    shutil.copytree(sample, "copy")
    expected = without_prose(json.loads((sample / "report.json").read_text()))
    report = read([Path("copy")])
    assert write_files(report, Path("copy")) and render_text(report)
    assert holds(json.loads(Path("copy/report.json").read_text()), expected)


def fresh(kind):
    shutil.rmtree("copy", ignore_errors=True)
    return shutil.copytree(SAMPLES / "format1" / kind, Path("copy"))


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
@given(st.sampled_from(["run", "recording", "forward"]), st.data())
def test_damaged_bytes_give_a_report_or_a_clear_error(kind, data):
    paths = [path for path in fresh(kind).rglob("*.*") if path.name != "report.json"]
    path = data.draw(st.sampled_from(sorted(paths)))
    content = path.read_bytes()
    at, cut = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 9, 10**6]))
    path.write_bytes(content[:at] + data.draw(st.binary(max_size=3)) + content[at + cut :])
    with contextlib.suppress(BadInput):
        assert render_text(read([Path("copy")]))


@FUZZ
@given(st.sampled_from(["run", "advise", "forward", "compare"]), st.data())
def test_a_wrong_value_in_the_header_gives_a_report_or_a_clear_error(kind, data):
    path = fresh(kind) / "run.json"
    node = header = json.loads(path.read_text())
    while True:
        key = data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        if not (isinstance(node[key], dict | list) and node[key] and data.draw(st.integers(0, 3))):
            break
        node = node[key]
    node[key] = data.draw(st.sampled_from([None, -1, 0, 3, 1e99, "", "x", [], {}, [[]]]))
    path.write_text(json.dumps(header))
    with contextlib.suppress(BadInput):
        report = load_report(Path("copy"))
        assert render_text(report) and render_json(report)
