"""What is reported of a load that reached the limit of recorded requests."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from msgspec import structs

import bench
from bench.analysis.read.saved_run import open_run
from bench.store.archive import Archive
from bench.store.folder import RunFolder
from bench.store.headers import SweepHeader
from tests.launching import ROOT


def copy_of(kind):
    return RunFolder(shutil.copytree(ROOT / "tests/samples/format1" / kind, Path(kind)))


def cut(folder, point, **changes):
    group = folder.load(point, 0)
    header = structs.replace(group.header, cut_short=("warm_up", "window"), **changes)
    folder.save(point, 0, Archive(header, group.tables))


def test_the_figures_end_where_the_load_was_stopped_and_every_output_says_so(command):
    folder = copy_of("run")
    requests = open_run(folder, SweepHeader).read_events(0, 0).requests
    start_ns = requests.sent[requests.episode >= 0].min()
    stop_ns = np.sort(requests.received[requests.episode >= 0])[2]
    replies = ((requests.received >= start_ns) & (requests.received <= stop_ns)).sum()
    phases = dict(folder.load(0, 0).header.phases)
    phases["stop"] = phases["configure"] + int(stop_ns)
    cut(folder, 0, phases=list(phases.items()))

    first, second = bench.load("run")["benchmark_results"]
    assert first["window_s"] == pytest.approx((stop_ns - start_ns) / 1e9)
    assert first["requests_per_s"] == pytest.approx(replies / first["window_s"])
    assert first["requests"] == 3 < (requests.episode >= 0).sum()
    assert first["cut_short"] == ["warm_up", "window"] and second["cut_short"] == []
    texts = [command("report", "run", *form).out for form in ([], ["--csv"])]
    texts += [Path("run", name).read_text() for name in ("report.html", "trace.json")]
    for text in (" ".join(text.split()) for text in texts):
        assert "warm-up of point 1 was cut short" in text and "40,000,000 recorded" in text
        assert "window of point 1 was cut short" in text and "point 2 was cut" not in text


def test_advise_still_gives_its_verdict():
    folder = copy_of("advise")
    before = bench.load("advise")["advice"]
    cut(folder, 1)
    assert bench.load("advise")["advice"]["verdict"] == before["verdict"] != "unknown"
