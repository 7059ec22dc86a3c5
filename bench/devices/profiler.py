"""Run torch.profiler, and put its events on our clock."""

import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from bench.host.clock import Clock
from bench.store import tables
from bench.store.profiler_trace import ProfilerTrace, read_profiler_trace

_ANCHOR = "actorbench_anchor"
_ANCHOR_TRIES = 20


class Profiler:
    """Starts at once. It sees only its own thread's operators, so use it where the model runs."""

    def __init__(self, cuda: bool, clock: Clock) -> None:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if cuda else [kinds.CPU]
        self._profile = torch.profiler.profile(activities=activities)
        self._clock = clock
        self._readings: list[int] = []
        with warnings.catch_warnings():  # torch 2.11 warns of cycles, and we have only one
            warnings.filterwarnings("ignore", "(?s).*Profiler clears events")
            self._profile.start()
        self._anchor()

    def finish(self) -> tuple[np.ndarray, list[str]]:
        self._anchor()
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "profile.json"
            self._profile.export_chrome_trace(str(path))
            return align(read_profiler_trace(path), self._readings)

    def _anchor(self) -> None:
        for _ in range(_ANCHOR_TRIES):
            with torch.profiler.record_function(_ANCHOR):
                self._readings.append(self._clock())


def align(trace: ProfilerTrace, readings: list[int]) -> tuple[np.ndarray, list[str]]:
    """Each reading lies inside an anchor; the shortest at each end tie the two clocks together."""
    table = np.sort(trace.table, order="start")
    is_anchor = (table["name"] == trace.names.index(_ANCHOR)) & (table["kind"] == tables.ANNOTATION)
    anchors, table = table[is_anchor], table[~is_anchor]
    lengths, middles = anchors["end"] - anchors["start"], (anchors["start"] + anchors["end"]) / 2
    assert len(anchors) == len(readings), "the profiler lost an anchor"
    half = len(readings) // 2
    first, last = lengths[:half].argmin(), half + lengths[half:].argmin()
    rate = (readings[last] - readings[first]) / (middles[last] - middles[first])
    for column in ("start", "end"):
        since_first = np.rint((table[column] - middles[first]) * rate).astype(np.int64)
        table[column] = readings[first] + since_first
    return table, trace.names
