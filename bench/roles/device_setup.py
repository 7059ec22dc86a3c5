"""From a device's name to a loaded, warmed device."""

import numpy as np
import torch

from bench.host.clock import Clock
from bench.plan import rules
from bench.plan.settings import ModelArgs, Point
from bench.serving.devices.cpu import CpuDevice, ThreadedCpuDevice
from bench.serving.devices.cuda import CudaDevice, padded_sizes
from bench.serving.devices.protocol import Device, Model, run_batch
from bench.serving.devices.simulated import SimulatedDevice
from bench.store.curve import Curve
from bench.workload.models.load import load_model


def select(point: Point, index: int) -> torch.device:
    """Make the nth agent's device current. The launcher has checked that it exists."""
    torch.set_num_threads(point.threads)
    name = point.device_of(index)
    if name == "auto" and torch.cuda.is_available():
        name = "cuda"
    if not name.startswith("cuda"):
        return torch.device("cpu")
    device = torch.device(f"cuda:{index % torch.cuda.device_count()}" if name == "cuda" else name)
    torch.cuda.set_device(device)
    return device


def place(
    model: Model, device: torch.device, sizes: list[int], graphs: bool, clock: Clock, pairs: int = 1
) -> CpuDevice | CudaDevice:
    """Give the model its buffers, filled with valid states, and a graph for each size if asked."""
    capacity = max(sizes)
    placed: CpuDevice | CudaDevice
    if device.type == "cuda":
        placed = CudaDevice(model, capacity, clock, device, pairs)
    else:
        placed = (ThreadedCpuDevice if pairs > 1 else CpuDevice)(model, capacity, clock)
    states = model.signature.draw(capacity, np.random.default_rng(0))
    for pair in placed.buffers:
        pair.states[:] = states
    if graphs and isinstance(placed, CudaDevice):
        placed.capture(sizes)
    return placed


def open_device(
    point: Point,
    index: int,
    model_args: ModelArgs | None,
    curves: dict[str, Curve],
    clock: Clock,
) -> Device:
    device = select(point, index)
    model = load_model(point, model_args, device)
    rules.check_bytes(point, model.signature.state.nbytes)
    rules.check_bytes(point, model.signature.reply.nbytes, "answer")
    capacity, pairs = point.batch_limit(index), 2 if point.overlap else 1
    if curve := curves.get(point.device_of(index)):
        return SimulatedDevice(curve, model.signature, capacity, clock, pairs)
    sizes = padded_sizes(capacity)
    with torch.inference_mode():
        placed = place(model, device, sizes, point.cuda_graphs, clock, pairs)
        # A GPU loads kernels on first use, and picks them by size.
        for size in sizes if device.type == "cuda" else [point.states_per_request]:
            run_batch(placed, size)
    return placed
