"""The headline figures of a device."""

import time
from statistics import median
from typing import Any

import torch

from bench.analysis.units import duration, number, percent
from bench.check.models import is_gpu, measured, mlp, opened
from bench.devices.protocol import run_batch

SECONDS, BATCH = 3.0, 256
STEADY_LOAD = {"observers": 8, "states_per_request": 128, "in_flight": 2, "max_batch": 1024}
TOWER = {"state_size": "2-19-19", "nlayers": 10, "width": 128, "observers": 8, "in_flight": 64}


def figures(device: str) -> str:
    """One on each line."""
    run: dict[str, Any] = {"duration_s": SECONDS, "warmup_s": SECONDS / 3}
    default = measured(device, model="mlp", **run)
    p95 = duration(default["observer latency (seconds)"]["p95"])
    run |= {"transport": "shm", "cuda_graphs": is_gpu(device)}
    rate = measured(device, **STEADY_LOAD, **run)["states_per_s"]
    lines = [
        f"default run: {number(default['requests_per_s'])} requests/s, p95 {p95}",
        f"MLP, a batch of {BATCH}: {_batch_times(device)}",
        f"MLP, served over shm: {number(rate)} states/s",
    ]
    if is_gpu(device):
        tower = measured(device, model="tower", **TOWER, **run, overlap=True, profile=True)
        kernels = "the profiler saw no kernel"
        if tower["profile"]["kernels"]:
            kernels = f"kernels run {percent(tower['profile']['kernel_share'])}"
        forward = percent(tower["agent_time"]["forward"])
        lines.append(f"overlapped tower: forward takes {forward} of the time, {kernels}")
    return "\n".join(lines)


def _batch_times(device: str) -> str:
    """With the copies. The ways take turns, so that a change of the machine's speed hits both."""
    ways = {"eager": False, "with graphs": True} if is_gpu(device) else {"eager": False}
    served = {way: opened(mlp(), device, BATCH, cuda_graphs=graphs) for way, graphs in ways.items()}
    times: dict[str, list[float]] = {way: [] for way in ways}
    until = time.perf_counter() + SECONDS / 3
    with torch.inference_mode():
        while time.perf_counter() < until:
            for way in ways:
                began = time.perf_counter()
                run_batch(served[way], BATCH)
                times[way].append(time.perf_counter() - began)
    return ", ".join(f"{duration(median(each))} {way}" for way, each in times.items())
