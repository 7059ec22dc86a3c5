"""Check the CUDA path on a real GPU, and print its figures: python tools/gpu_check.py

It needs only actorbench's dependencies, and takes some minutes. Exits 1 if a check fails.
Name checks to run only those.
"""

import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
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
from bench.plan.sweep import describe
from bench.roles.activity import SetUp
from bench.roles.device_setup import open_device
from bench.roles.job import Job
from bench.serving.devices.cuda import CudaDevice
from bench.serving.devices.protocol import Device, Model, run_batch
from bench.serving.layout import Layout, Signature
from bench.store import tables
from bench.store.codec import JsonObject

MLP = Point(model=f"{ROOT}/examples/deep_cfr.py:net", device="cuda", in_flight=32, max_batch=256)
CONVOLUTIONS = replace(MLP, model=f"{Path(__file__).resolve()}:convolutions")
SIZES = (1, 3, 8, 100, 256, 5)
# The error that a precision may have, as a share of how far apart two states' answers are.
ALLOWED = {"fp32": 0.03, "tf32": 0.05, "fp16": 0.05, "bf16": 0.25}
_SCRATCH = tempfile.TemporaryDirectory()


def convolutions() -> tuple[torch.nn.Module, np.ndarray]:
    """Unlike the untrained tower's, its answers depend strongly on the state."""
    layers = [torch.nn.Conv2d(2, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU()]
    module = torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(320, 8))
    return module, np.zeros((2, 6, 7), np.float32)


def opened(point: Point) -> Device:
    set_up = SetUp(Path(_SCRATCH.name), lambda text: None)
    return open_device(Job(point=point, transport="shm"), 0, time.perf_counter_ns, set_up).device


@torch.inference_mode()
def answers(device: Device, sizes: Sequence[int] = SIZES) -> np.ndarray:
    """One row for each state. It keeps all the device's buffers busy, as the serving loop does."""
    rows: list[np.ndarray] = []
    running: list[tuple[int, int, object]] = []

    def finish_oldest() -> None:
        buffer, count, ticket = running.pop(0)
        device.wait(ticket)
        replies = bytes(device.buffers[buffer].replies[: count * device.signature.reply.nbytes])
        rows.append(np.frombuffer(replies, np.float32).reshape(count, -1))

    for turn, count in enumerate(sizes):
        buffer, states = (
            turn % len(device.buffers),
            device.signature.draw(count, np.random.default_rng(turn)),
        )
        device.buffers[buffer].states[: len(states)] = states
        running.append((buffer, count, device.submit(buffer, count)))
        if len(running) == len(device.buffers):
            finish_oldest()
    while running:
        finish_oldest()
    return np.concatenate(rows)


def worst_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Of any row, as a share of the usual distance between two rows. A swap gives about 1."""
    apart = np.median(np.linalg.norm(expected - np.roll(expected, 1, 0), axis=1))
    return float(np.linalg.norm(found - expected, axis=1).max() / apart)


def _match_the_cpu(points: Iterable[Point]) -> str:
    worst = 0.0
    for point in points:
        plain = Point(model=point.model, device="cpu", in_flight=point.in_flight)
        error = worst_error(answers(opened(point)), answers(opened(plain)))
        what = describe(point, ["model", "precision", "cuda_graphs", "overlap", "compile"])
        assert error <= ALLOWED[point.precision], f"{what}: off by {error:.0%} of a row's distance"
        worst = max(worst, error / ALLOWED[point.precision])
    return f"the worst error is {worst:.0%} of what its precision allows"


def outputs_match_the_cpu() -> str:
    # tf32 comes last, since it changes a setting of the whole process.
    ways = itertools.product(("fp32", "fp16", "bf16", "tf32"), (False, True), (False, True))
    try:
        return _match_the_cpu(
            replace(point, precision=precision, cuda_graphs=graphs, overlap=overlap)
            for precision, graphs, overlap in ways
            for point in (MLP, CONVOLUTIONS)
        )
    finally:
        torch.set_float32_matmul_precision("highest")


def compiled_outputs_match_the_cpu() -> str:
    return _match_the_cpu(
        replace(CONVOLUTIONS, compile=how, cuda_graphs=both, overlap=both)
        for how in ("inductor", "aot")
        for both in (False, True)
    )


@torch.inference_mode()
def stamps_say_when_the_model_ran() -> str:
    """A kernel of known length must show that length, at its true place, however late we look."""
    cycles, clock = 10_000_000, time.perf_counter_ns

    def spin(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        torch.cuda._sleep(cycles)
        return inputs

    def timed_by_the_host() -> int:
        torch.cuda.synchronize()
        before = clock()
        spin([])
        torch.cuda.synchronize()
        return clock() - before

    true_ns = median(timed_by_the_host() for _ in range(20))
    layout = Layout.of(np.zeros(1, np.float32))
    for graphs in (False, True):
        model = Model(spin, Signature(layout, layout, None))
        device = CudaDevice(model, 1, clock, torch.device("cuda:0"), pairs=2)
        if graphs:
            device.capture([1])
        errors = []
        for late_s in (0, 0.05) * 10:
            before, tickets = clock(), [device.submit(buffer, 1) for buffer in (0, 1)]
            time.sleep(late_s)
            stamps = np.array([device.wait(ticket) for ticket in tickets]).ravel() - before
            errors.append(np.abs(stamps / true_ns - [0, 1, 1, 2]).max())
        worst = max(median(errors[0::2]), median(errors[1::2]))
        assert worst < 0.2, f"{graphs=}: a stamp is off by {worst:.0%} of the kernel's length"
    return f"around a kernel of {true_ns / 1e6:.1f} ms, eager and graphed"


def graphs_sample_afresh() -> str:
    device = opened(Point(device="cuda", cuda_graphs=True))
    drawn = {answers(device, [8]).tobytes() for _ in range(20)}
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
    result = measured(observers=2, transport="rpc", warmup_s=1, duration_s=1, profile=True)
    assert result["profile"]["kernels"] and result["clock"]["out_of_order"] == 0
    gpu, share = result["per_agent"][0]["gpu"], result["profile"]["kernel_share"]
    return f"a kernel ran for {share:.0%} of the time; NVML: {gpu}"


def a_server_follows_its_updates(device: str = "cuda", graphs: bool = True) -> str:
    net, state = torch.nn.Linear(64, 8).to(device), np.ones(64, np.float32)
    with bench.Server(
        net, example=state, device=device, cuda_graphs=graphs, overlap=True
    ) as server:
        infer = server.client()
        for number in range(1, 21):
            with torch.no_grad():
                net.weight.fill_(number)
                net.bias.zero_()
            version = server.update(net.state_dict())
            assert np.allclose(infer(state), 64 * number) and infer.version == version, number
    return f"{version} updates reached the served model"


def measured(**settings: Any) -> JsonObject:
    with tempfile.TemporaryDirectory() as folder:
        content = bench.run(**{"model": MLP.model, **settings}, device="cuda", run_dir=folder)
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
    tower = {"model": "tower", "state_size": "2-19-19", "nlayers": 10, "width": 128}
    load = {
        "observers": 8,
        "transport": "shm",
        "in_flight": 64,
        "overlap": True,
        "cuda_graphs": True,
    }
    result = measured(**tower, **load, duration_s=3, profile=True)
    kernels, forward = result["profile"]["kernel_share"], result["agent_time"]["forward"]
    print(f"overlapped tower: forward {forward:.0%}, kernels {kernels:.0%} (target >= 90%)")


CHECKS: tuple[Callable[[], str], ...] = (
    outputs_match_the_cpu,
    compiled_outputs_match_the_cpu,
    stamps_say_when_the_model_ran,
    graphs_sample_afresh,
    recorded_spans_show_device_time,
    a_profiled_run_sees_kernels,
    a_server_follows_its_updates,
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
