"""From a point's settings to a device that is loaded, compiled, checked and warm."""

import hashlib
import os
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from bench.devices.checking import TOLERANCES, check_answers, eager_answer
from bench.devices.cpu import CpuDevice, ThreadedCpuDevice
from bench.devices.cuda import CudaDevice, padded_sizes
from bench.devices.freezing import refuse_draws_on_the_host
from bench.devices.protocol import Device, Model
from bench.devices.simulated import SimulatedDevice
from bench.devices.warming import warm
from bench.errors import BadInput
from bench.host.clock import Clock
from bench.models.compiling import compile_model, has_cuda_toolkit
from bench.models.load import LoadedModel, load_model
from bench.models.source import Given
from bench.models.vetting import one_state_flags, vetted
from bench.plan import limits, rules
from bench.plan.settings import Point
from bench.roles.activity import SetUp
from bench.roles.job import Job


@dataclass(frozen=True)
class OpenDevice:
    device: Device
    model: LoadedModel  # as it is before any compiling
    warmed_sizes: tuple[int, ...] | None = None  # None where a first call costs no more
    tf32: tuple[str, ...] | None = None  # on a GPU, what may run as tf32


def open_device(
    job: Job,
    index: int,
    clock: Clock,
    set_up: SetUp,
    given: Given | None = None,
    is_strict: bool = False,
) -> OpenDevice:
    """The device of the nth agent, or with `local` of the nth observer.

    With `is_strict`, as for a server, a model whose replies may be wrong is refused.
    """
    point = job.point
    where = select(point, index)
    if point.compile == "aot" and where.type == "cuda" and not has_cuda_toolkit():
        raise rules.lacks_toolkit("this host")  # for a server; a benchmark's launcher has asked
    eager = load_model(point, job.model_args, where, given)
    rules.check_bytes(point, eager.signature.state.nbytes)
    rules.check_bytes(point, eager.signature.reply.nbytes, "answer")
    capacity, pairs = point.batch_limit(index), 2 if point.overlap else 1
    if eager.fixed_batch_remedy and point.served and capacity > 1:
        raise BadInput(
            f"{os.path.basename(point.model)} has a fixed batch size of 1, but batches may have "
            f"{capacity:,} states; set {one_state_flags(point)}, or {eager.fixed_batch_remedy}"
        )
    if point.served or not index:  # with `local`, one observer's check does for all
        set_up.begin("checking the model")
        eager = vetted(eager, point, capacity, where, set_up.advance)
    if is_strict and (refusals := [r.text for r in eager.remarks if r.level == "refusal"]):
        raise BadInput(" ".join(refusals))
    if curve := job.curves.get(point.device_of(index)):
        simulated = SimulatedDevice(curve, eager.signature, capacity, clock, pairs)
        return OpenDevice(simulated, eager)
    model = compiled(eager, job, where, capacity, set_up)
    with torch.inference_mode():
        sizes = padded_sizes(capacity, point.fewest_states)
        device = place(model, eager, point, where, sizes, clock, set_up)
        set_up.begin("running the model at each batch size")
        sizes = sizes_to_warm(point, capacity)
        warmed = warm(device, sizes, limits.WARMING_S * 10**9, clock, set_up.advance)
    set_up.begin("setting up")
    tf32 = uses_of_tf32() if isinstance(device, CudaDevice) else None
    return OpenDevice(device, eager, tuple(warmed), tf32)


def select(point: Point, index: int) -> torch.device:
    """Make the nth agent's device current. The launcher has counted the host's GPUs."""
    torch.set_num_threads(point.threads)
    name = point.device_of(index)
    if name == "auto" and (point.cuda_graphs or torch.cuda.is_available()):
        name = "cuda"
    if not name.startswith("cuda"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        flag = "--cuda_graphs True" if point.cuda_graphs else f"--device {name}"
        raise BadInput(f"{flag} needs CUDA, which torch cannot start here; is the driver too old?")
    device = torch.device(f"cuda:{index % torch.cuda.device_count()}" if name == "cuda" else name)
    torch.cuda.set_device(device)
    if point.precision == "tf32":
        torch.set_float32_matmul_precision("high")
    return device


def uses_of_tf32() -> tuple[str, ...]:
    """Asked of torch, since a user's own code may have changed it."""
    backends = {"convolutions": torch.backends.cudnn.conv, "matmuls": torch.backends.cuda.matmul}  # type: ignore[attr-defined]
    return tuple(name for name, backend in backends.items() if backend.fp32_precision == "tf32")


def compiled(
    eager: LoadedModel, job: Job, where: torch.device, capacity: int, set_up: SetUp
) -> Model:
    """Also refuses a model whose random numbers graphs or compiling would freeze."""
    point = job.point
    states = eager.signature.draw(3, np.random.default_rng(0))
    with torch.inference_mode():
        refuse_draws_on_the_host(
            partial(eager_answer, eager, states, where),
            eager.generators,
            has_graphs=point.cuda_graphs and where.type == "cuda",
            is_exported=point.compile == "aot",
        )
    if point.compile == "none":
        return eager
    set_up.begin("compiling the model", limits.COMPILING_S)
    # All that decides the compiled code. A user's function may build another model for each seed.
    identity = (
        job.run_id,
        point.compile,
        point.model,
        point.seed if point.has_own_model else None,
        eager.signature.state,
        eager.signature.reply,
        point.nlayers,
        point.width,
        point.out_features,
        point.model_method,
        point.eval_mode,
        point.env,
        point.precision,
        point.threads,
        torch.cuda.get_device_name(where) if where.type == "cuda" else "cpu",
    )
    folder = set_up.scratch / hashlib.sha256(ascii(identity).encode()).hexdigest()[:20]
    line = (
        f"compiling {point.model} for {where.type} with --compile {point.compile}; this may take "
        "minutes, and later points and repeats reuse it"
    )
    return compile_model(
        eager, point.compile, where, capacity, folder, lambda: set_up.announce(line)
    )


def place(
    model: Model,
    eager: Model,
    point: Point,
    where: torch.device,
    sizes: list[int],
    clock: Clock,
    set_up: SetUp,
) -> CpuDevice | CudaDevice:
    """Give the model buffers of valid states, and if asked a graph for each size; then check it."""
    # The dry run has already shown that the model takes 3 states, and `costs` needs two sizes.
    capacity = max(sizes) if point.cuda_graphs else max(*sizes, 3)
    if isinstance(eager, LoadedModel) and eager.module is None:
        where = torch.device("cpu")  # it takes NumPy arrays, and moves them itself
    device: CpuDevice | CudaDevice
    if where.type == "cuda":
        device = CudaDevice(model, capacity, clock, where, pairs=2 if point.overlap else 1)
    else:
        device = (ThreadedCpuDevice if point.overlap else CpuDevice)(model, capacity, clock)
    states = model.signature.draw(capacity, np.random.default_rng(0))
    for pair in device.buffers:
        pair.states[:] = states
    flags = []
    if point.cuda_graphs and isinstance(device, CudaDevice):
        set_up.begin("capturing CUDA graphs")
        device.capture(sizes, set_up.advance)
        flags.append("--cuda_graphs True")
    if point.overlap:
        flags.append("--overlap True")
    if point.compile != "none":
        flags.append(f"--compile {point.compile}")
    if flags:
        set_up.begin("checking the model's answers")
        tolerance = TOLERANCES[point.precision]
        check_answers(
            device, eager, where, capacity, tolerance, " and ".join(flags), set_up.advance
        )
    return device


def sizes_to_warm(point: Point, capacity: int) -> list[int]:
    """Every size that a batch can have, the likeliest first."""
    sizes = list(range(point.fewest_states, capacity + 1, point.fewest_states))
    if point.rate or point.worker:
        return sizes
    return [sizes[-1], *sizes[:-1]]  # a closed loop tends to fill its batches
