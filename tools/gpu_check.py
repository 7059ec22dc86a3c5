"""Check the CUDA path on a real GPU, and print its figures: python tools/gpu_check.py

It needs only actorbench's dependencies, and takes under five minutes. Exits 1 if a check fails.
Name checks to run only those.
"""

import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

import numpy as np
import torch

import bench
from bench import timeline
from bench.analysis.read.recordings import read_recordings
from bench.plan.settings import Point
from bench.roles.device_setup import open_device
from bench.serving.devices.protocol import Device, run_batch
from bench.store import tables

MLP = Point(model=f"{ROOT}/examples/deep_cfr.py:net", device="cuda", in_flight=32)
TOWER = Point(model="tower", state_size="2-6-7", width=16, nlayers=2, device="cuda", in_flight=32)
SIZES = (1, 3, 8, 100, 256, 5)


def opened(point: Point) -> Device:
    return open_device(point, 0, None, {}, time.perf_counter_ns)


def answers(device: Device, count: int) -> np.ndarray:
    states = device.signature.draw(count, np.random.default_rng(count))
    device.buffers[0].states[: len(states)] = states
    with torch.inference_mode():
        run_batch(device, count)
    return np.frombuffer(
        bytes(device.buffers[0].replies[: count * device.signature.reply.nbytes]), np.float32
    )


def outputs_match_the_cpu() -> str:
    worst = 0.0
    for point in (MLP, TOWER):
        cpu = opened(replace(point, device="cpu"))
        for precision, allowed in (("fp32", 2e-3), ("fp16", 1e-2), ("bf16", 5e-2)):
            for graphs in (False, True):
                gpu = opened(replace(point, precision=precision, cuda_graphs=graphs))
                for count in SIZES:
                    error = np.abs(answers(gpu, count) - answers(cpu, count)).max()
                    assert error <= allowed, f"{point.model} {precision} {graphs=}: off by {error}"
                    worst = max(worst, error / allowed)
    return f"the worst error is {worst:.0%} of what its precision allows"


def device_stamps_lie_inside_host_stamps() -> str:
    for graphs in (False, True):
        device = opened(replace(MLP, cuda_graphs=graphs))
        with torch.inference_mode():
            for count in SIZES * 100:
                before = time.perf_counter_ns()
                start, end = run_batch(device, count)
                assert before <= start < end <= time.perf_counter_ns(), f"{graphs=}, batch {count}"
    return "eager and graphed"


def graphs_sample_afresh() -> str:
    device = opened(Point(device="cuda", cuda_graphs=True))
    drawn = {answers(device, 8).tobytes() for _ in range(20)}
    assert len(drawn) > 1, "every replay chose the same actions"
    return f"{len(drawn)} different batches of 20"


def recorded_spans_show_device_time() -> str:
    matrix = torch.rand(4096, 4096, device="cuda:0")
    with tempfile.TemporaryDirectory() as folder:
        timeline.start("check", folder=folder)
        for _ in range(5):
            with timeline.span("whole"):
                with timeline.span("product", device="cuda:0"):
                    matrix @ matrix
                torch.cuda.synchronize()
        timeline.stop()
        events = read_recordings([Path(folder)]).processes[0].events
    wholes = [event for event in events if event.name == "whole"]
    products = [event for event in events if event.kind == tables.DEVICE_SPAN]
    for whole, product in zip(wholes, products, strict=True):
        assert whole.start - 2e5 <= product.start < product.end <= whole.end + 2e5, product
    return f"a product takes {(products[-1].end - products[-1].start) / 1e6:.2f} ms"


def a_profiled_run_sees_kernels() -> str:
    result = measured(observers=2, transport="rpc", duration_s=1, profile=True)
    assert result["profile"]["kernels"] and result["clock"]["out_of_order"] == 0
    gpu, share = result["per_agent"][0]["gpu"], result["profile"]["kernel_share"]
    return f"a kernel ran for {share:.0%} of the time; NVML: {gpu}"


def measured(**settings: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        content = bench.run(model=MLP.model, device="cuda", run_dir=folder, **settings)
    return dict(content["benchmark_results"][0])


def figures() -> None:
    devices = [opened(replace(MLP, cuda_graphs=graphs)) for graphs in (False, True)]
    times: list[list[int]] = [[], []]
    with torch.inference_mode():
        for _ in range(2000):
            for device, own in zip(devices, times):
                before = time.perf_counter_ns()
                run_batch(device, 256)
                own.append(time.perf_counter_ns() - before)
    eager, graphed = (median(own) / 1e3 for own in times)
    print(f"batch 256: eager {eager:.0f} us, graphs {graphed:.0f} us")
    print(f"graphs / eager: {graphed / eager:.2f} (target <= 0.5)")
    load = {"observers": 8, "transport": "shm", "states_per_request": 128, "in_flight": 2}
    result = measured(**load, max_batch=1024, cuda_graphs=True, duration_s=3, repeats=3)
    print(f"end to end: {result['states_per_s']:,.0f} states/s (target >= 1,000,000)")


CHECKS: tuple[Callable[[], str], ...] = (
    outputs_match_the_cpu,
    device_stamps_lie_inside_host_stamps,
    graphs_sample_afresh,
    recorded_spans_show_device_time,
    a_profiled_run_sees_kernels,
)


def main() -> int:
    if not torch.cuda.is_available():
        print(f"error: torch {torch.__version__} finds no GPU", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    failures = 0
    by_name = {check.__name__: check for check in CHECKS}
    for check in [by_name[name] for name in sys.argv[1:]] or CHECKS:
        title = check.__name__.replace("_", " ")
        try:
            print(f"ok      {title}: {check()}", flush=True)
        except Exception as error:
            print(f"FAILED  {title}: {error}", flush=True)
            failures += 1
    if not sys.argv[1:]:
        figures()
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
