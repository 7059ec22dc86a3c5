"""Input that is too large gets one line, and costs no memory. The large files are sparse."""

import gzip
import os
import shutil
import struct
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import bench
from bench.plan import limits
from bench.store import profiler_trace, sizes, tables
from tests.launching import ROOT

MIB, GIB = 2**20, 2**30
RAW = "run/raw/point1-repeat1.npz"
TAIL = "killed_recording/server-25170-b9133e44.0.tail"


@pytest.fixture
def refusal(command, monkeypatch):
    monkeypatch.setattr("bench.analysis.read.recording_files.usable_memory", lambda: 6 * GIB)
    shutil.copytree(ROOT / "tests/samples/format1", ".", dirs_exist_ok=True)
    command("report", "nothing", code=2)  # imports all that a refusal needs

    def refuse(*words):
        tracemalloc.start()
        try:
            (line,) = command(*words, code=2).err.splitlines()
            assert tracemalloc.get_traced_memory()[1] < 16 * MIB and not Path("reports").exists()
        finally:
            tracemalloc.stop()
        return line

    return refuse


@pytest.mark.parametrize(
    ("name", "size", "words", "said"),
    [
        ("run/run.json", GIB, "report run", "limit of 512 MiB"),
        ("run/report.json", GIB, "compare run run/report.json", "limit of 512 MiB"),
        ("compare/raw/old.json", GIB, "report compare", "limit of 512 MiB"),
        (RAW, 17 * GIB, "report run", "limit of 16 GiB"),
        (RAW, 15 * GIB, "compare run run", "is damaged"),
        ("forward/raw/point1-repeat1.npz", 17 * GIB, "report forward", "limit of 16 GiB"),
        (TAIL, GIB, "report killed_recording", "limit of 256 MiB"),
        (TAIL, 3 * GIB, "report killed_recording", "3 GiB, past the limit of 2 GiB"),
        ("recording/x.timeline", 3 * GIB, "report recording --events", "past the limit of 2 GiB"),
        ("trace.json", 2 * GIB, "report trace.json", "limit of 1 GiB"),
        ("weights.pt", GIB, "report weights.pt", "no torch.profiler trace"),
        ("weights.pt", 500 * MIB, "compare weights.pt run", "is damaged"),
    ],
)
def test_a_large_file(name, size, words, said, refusal):
    Path(name).touch()
    os.truncate(name, size)
    line = refusal(*words.split())
    assert said in line and Path(name).parts[0] in line


def test_a_large_chunk(refusal):
    Path("recording/a.timeline").write_bytes(struct.pack("<4sQ", b"abtl", 300 * MIB))
    os.truncate("recording/a.timeline", 400 * MIB)
    assert "a.timeline passes the limit of 256 MiB" in refusal("report", "recording")


def test_what_inflates_too_far(refusal, monkeypatch):
    expected, arrays = bench.load("run"), dict(np.load(RAW))
    np.savez_compressed(RAW, **arrays)
    assert bench.load("run") == expected
    np.savez_compressed(RAW, **arrays, more=np.zeros(20 * MIB, np.uint8))
    assert "inflating 50-fold" in refusal("report", "run")

    monkeypatch.setattr(profiler_trace, "MOST_BYTES", 20 * MIB)
    Path("t.gz").write_bytes(gzip.compress(b"[" + b" " * 20 * MIB, 1))
    assert "limit of 20 MiB" in refusal("report", "t.gz")
    monkeypatch.setattr(sizes, "MOST_OBJECTS", 9)
    Path("t.gz").write_bytes(gzip.compress(b"[" + b"{}," * 10))
    assert "limit of 9 JSON objects" in refusal("report", "t.gz")


def test_the_largest_run_fits():
    """Each request is a batch of its own, and has a timer."""
    columns = tables.SENDS + tables.RECEIPTS + tables.TIMERS + tables.SERVED + tables.BATCHES
    assert 1.5 * limits.RECORDED_REQUESTS * 8 * len(columns) < sizes.RAW.most_bytes
