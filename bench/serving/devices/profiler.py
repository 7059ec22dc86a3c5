"""Run torch.profiler, and put its events on our clock."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch

from bench.host.clock import Clock
from bench.store import tables
from bench.store.codec import JsonObject

_ANCHOR = "actorbench_anchor"
_ANCHOR_TRIES = 20
_KINDS = {
    "kernel": "kernel",
    "gpu_memcpy": "copy",
    "gpu_memset": "copy",
    "cuda_runtime": "api",
    "cuda_driver": "api",
    "cpu_op": "operator",
}


class Profiler:
    """Starts at once. It sees only its own thread's operators, so use it where the model runs."""

    def __init__(self, cuda: bool, clock: Clock) -> None:
        kinds = torch.profiler.ProfilerActivity
        activities = [kinds.CPU, kinds.CUDA] if cuda else [kinds.CPU]
        self._profile = torch.profiler.profile(activities=activities)
        self._clock = clock
        self._readings: list[int] = []
        self._profile.start()
        self._anchor()

    def finish(self) -> tuple[np.ndarray, list[str]]:
        self._anchor()
        self._profile.stop()
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "profile.json"
            self._profile.export_chrome_trace(str(path))
            return align(json.loads(path.read_bytes())["traceEvents"], self._readings)

    def _anchor(self) -> None:
        for _ in range(_ANCHOR_TRIES):
            with torch.profiler.record_function(_ANCHOR):
                self._readings.append(self._clock())


def align(events: list[JsonObject], readings: list[int]) -> tuple[np.ndarray, list[str]]:
    """Each reading lies inside an anchor; the shortest at each end tie the two clocks together."""
    slices = sorted((e for e in events if e.get("ph") == "X"), key=lambda e: float(e["ts"]))
    anchors = [e for e in slices if e["name"] == _ANCHOR and e.get("cat") == "user_annotation"]
    pairs, half = list(zip(anchors, readings, strict=True)), len(readings) // 2
    (first, first_ns), (last, last_ns) = (
        min(part, key=lambda pair: pair[0]["dur"]) for part in (pairs[:half], pairs[half:])
    )
    first_us, last_us = (float(e["ts"]) + e["dur"] / 2 for e in (first, last))
    ns_per_us = (last_ns - first_ns) / (last_us - first_us)

    log, names = tables.Log(tables.PROFILE), dict[str, int]()
    for event in slices:
        if kind := _KINDS.get(event.get("cat", "")):
            start_us = float(event["ts"]) - first_us
            log.add(
                tables.PROFILE_KINDS.index(kind),
                names.setdefault(event["name"], len(names)),
                first_ns + round(start_us * ns_per_us),
                first_ns + round((start_us + event["dur"]) * ns_per_us),
            )
    return log.table(), list(names)
