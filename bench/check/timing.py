"""Checks of our times and counters against plain torch, and a device's headline figures."""

import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from bench import timeline
from bench.analysis.read.recordings import read_recordings
from bench.analysis.units import duration, number, percent
from bench.check.child import is_gpu, measured, mlp, opened
from bench.check.runner import Skipped, require
from bench.devices.nvml import UNKNOWN, open_meter
from bench.devices.protocol import run_batch
from bench.store import tables

_CYCLES, _CPU_PAUSE_S = 20_000_000, 0.01  # either takes about 10 ms
_ALLOWED = 0.2  # of a pause's length
_ROUNDS = 9  # medians of these count, so that a stall of the machine fails nothing
_IF_BUSY = "; is another program using this device?"
SECONDS, BATCH = 3.0, 256
STEADY_LOAD = {"observers": 8, "states_per_request": 128, "in_flight": 2, "max_batch": 1024}
TOWER = {"state_size": "2-19-19", "nlayers": 10, "width": 128, "observers": 8, "in_flight": 64}


def stamps(device: str) -> str:
    """Two pauses behind a third must show their length and their order, however late we look."""
    pause_ns, worst = _timed_pause_ns(device), 0.0
    for graphs in (False, True) if is_gpu(device) else (False,):
        model = _Pausing(), np.zeros(1, np.float32)
        served = opened(model, device, 1, overlap=True, cuda_graphs=graphs, check=False)
        for late_s in (0, 5 * pause_ns / 1e9):
            found = []
            for _ in range(_ROUNDS):
                began = time.perf_counter_ns()
                with served.made_current():
                    _pause(device)  # or a clock that is early would hide behind the submit's time
                with torch.inference_mode():
                    tickets = [served.submit(n, 1) for n in (0, 1)]
                    time.sleep(late_s)
                    found.append(np.ravel([served.wait(ticket) for ticket in tickets]) - began)
            worst = max(worst, _error(found, [1, 2, 2, 3], pause_ns))
    return _verdict("batches' stamps", worst, pause_ns)


def recorder(device: str) -> str:
    """On a GPU, the span's pause is queued behind another, so the host sees none of its length."""
    pause_ns = _timed_pause_ns(device)
    timeline.start("check", folder="recording")
    for _ in range(_ROUNDS):
        timeline.mark("began")
        _pause(device)
        with timeline.span("pause", device=device):
            _pause(device)
        _synchronise(device)
    timeline.stop()
    events = read_recordings([Path("recording")]).processes[0].events
    kind = tables.DEVICE_SPAN if is_gpu(device) else tables.SPAN
    begins = [event.start for event in events if event.name == "began"]
    spans = [(e.start, e.end) for e in events if e.name == "pause" and e.kind == kind]
    require(len(spans) == _ROUNDS, f"{len(spans)} of {_ROUNDS} spans were recorded on the device")
    found = [np.subtract(span, began) for span, began in zip(sorted(spans), sorted(begins))]
    return _verdict("spans", _error(found, [1, 2], pause_ns), pause_ns)


def nvml(device: str) -> str:
    if not is_gpu(device):
        raise Skipped("only a GPU has these counters")
    try:
        read = open_meter(str(torch.cuda.get_device_properties(device).uuid))
    except LookupError as error:
        raise Skipped(str(error)) from None
    pauses = round(1.5e9 / _timed_pause_ns(device))  # NVML's window may be a second long
    _, before, _ = read()
    block = torch.ones(256 << 20, dtype=torch.uint8, device=device)
    for _ in range(pauses):
        _pause(device)
    time.sleep(1.2)
    percent, after, milliwatts = read()
    _synchronise(device)
    seen = []
    if after != UNKNOWN:
        seen.append(f"{block.nbytes >> 20} MiB of torch's show as {after - before >> 20}")
        require(after - before >= 0.9 * block.nbytes, seen[-1] + _IF_BUSY)
    if percent != UNKNOWN:
        seen.append(f"a busy GPU shows {percent}%")
        require(percent >= 80, seen[-1])
    if not seen:
        raise Skipped("NVML gives neither memory nor utilisation for this GPU")
    return ", ".join([*seen, *[f"at {milliwatts / 1e3:.0f} W"] * (milliwatts != UNKNOWN)])


def profiler(device: str) -> str:
    """A whole run must have its stamps in order, and torch.profiler must see its work."""
    result = measured(device, observers=2, warmup_s=0.3, duration_s=0.5, profile=True)
    require(not result["clock"]["out_of_order_beyond_bound"], "stamps are out of order")
    what = "kernels" if is_gpu(device) else "cpu_operators"
    require(result["profile"][what], f"torch.profiler saw no {what.replace('_', ' ')} in a run")
    return f"a run of {result['requests']:,} requests has its stamps in order, and a profile"


class _Pausing(torch.nn.Module):
    def forward(self, states: torch.Tensor) -> torch.Tensor:
        _pause(states.device.type)
        return states


def _pause(device: str) -> None:
    torch.cuda._sleep(_CYCLES) if is_gpu(device) else time.sleep(_CPU_PAUSE_S)


def _synchronise(device: str) -> None:
    if is_gpu(device):
        torch.cuda.synchronize()


def _timed_pause_ns(device: str) -> float:
    """By the host's clock alone. The first rounds bring a GPU's clock up to speed."""
    lengths = []
    for _ in range(3 * _ROUNDS):
        began = time.perf_counter_ns()
        _pause(device)
        _synchronise(device)
        lengths.append(time.perf_counter_ns() - began)
    return median(lengths[-_ROUNDS:])


def _error(rounds: list[np.ndarray], expected: list[int], pause_ns: float) -> float:
    """`expected` counts pauses, and so does the result."""
    return float(np.abs(np.median(rounds, 0) / pause_ns - expected).max())


def _verdict(what: str, error: float, pause_ns: float) -> str:
    text = (
        f"around work of {pause_ns / 1e6:.1f} ms, {what} are off by {error * pause_ns / 1e6:.2f} ms"
    )
    require(error < _ALLOWED, text + _IF_BUSY)
    return text


def figures(device: str) -> str:
    """The device's rates and latencies, one on each line."""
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
    """Time a batch with its copies. Eager calls and graphs alternate, so drift affects both."""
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
