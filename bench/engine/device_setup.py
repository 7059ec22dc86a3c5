"""From an engine's settings to a device that is loaded, compiled, checked and warm."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from bench.devices.checking import TOLERANCES, check_answers, eager_answer
from bench.devices.cpu import CpuDevice, ThreadedCpuDevice
from bench.devices.cuda import CudaDevice, padded_sizes
from bench.devices.generators import refuse_draws_on_the_host
from bench.devices.protocol import Device, Model, run_batch
from bench.devices.simulated import SimulatedDevice
from bench.engine.activity import SetUp
from bench.errors import BadInput, is_out_of_memory
from bench.host.clock import Clock
from bench.models import padding
from bench.models.compiling import compile_model, has_cuda_toolkit
from bench.models.load import LoadedModel, load_model
from bench.models.source import Given
from bench.models.vetting import one_state_flags, vetted
from bench.plan import limits, rules
from bench.plan.engine import EngineSpec
from bench.wire.layout import Signature
from bench.wire.slots import Slots

_QUICK_NS, _GROWN_BYTES = 100_000_000, 64 << 20


@dataclass(frozen=True)
class OpenDevice:
    device: Device
    model: LoadedModel  # as it is before any compiling
    batch_limit: int
    warmed_sizes: tuple[int, ...] | None = None  # None where a first call costs no more
    tf32: tuple[str, ...] | None = None  # on a GPU, what may run as tf32


def open_device(
    spec: EngineSpec,
    clock: Clock,
    set_up: SetUp,
    given: Given | None = None,
    is_strict: bool = False,
) -> OpenDevice:
    """With `is_strict`, as for a server, a model whose replies may be wrong is refused."""
    where, capacity = select(spec), spec.batch_limit
    if spec.model.compile == "aot" and where.type == "cuda" and not has_cuda_toolkit():
        raise rules.lacks_toolkit("this host")  # for a server; a benchmark's launcher has asked
    eager = load_model(spec, where, given)
    rules.check_bytes(eager.signature.state.nbytes, spec.most_states, spec.total_slots)
    rules.check_bytes(eager.signature.reply.nbytes, spec.most_states, spec.total_slots, "answer")
    if eager.fixed_batch_remedy and spec.server.served and capacity > 1:
        raise BadInput(
            f"{os.path.basename(spec.model.model)} has a fixed batch size of 1, but batches may "
            f"have {capacity:,} states; set {one_state_flags(spec)}, or {eager.fixed_batch_remedy}"
        )
    if spec.server.served or not spec.index:  # with `local`, one observer checks for all
        set_up.begin("checking the model")
        eager = vetted(eager, spec, where, set_up.advance)
    if is_strict and (refusals := [r.text for r in eager.remarks if r.level == "refusal"]):
        raise BadInput(" ".join(refusals))
    if spec.grows_to > capacity:
        set_up.begin("finding the largest batch")
        capacity = _largest_quick_batch(eager, spec, where, clock, set_up)
    size_for: Callable[[int], int] | None = None
    has_graphs = spec.server.cuda_graphs and where.type == "cuda"  # they pad by themselves
    if padding.should_pad(spec.server.pad_batches, eager) and not has_graphs:
        size_for = partial(padding.power_of_two, unit=spec.fewest_states, limit=capacity)
    if spec.curve:
        pairs = 2 if spec.server.overlap else 1
        simulated = SimulatedDevice(spec.curve, eager.signature, capacity, clock, pairs)
        simulated.padded = size_for or simulated.padded
        return OpenDevice(simulated, eager, capacity)
    model = compiled(eager, spec, where, capacity, set_up)
    if size_for:
        model = padding.padded(model, size_for)
    with torch.inference_mode():
        sizes = padded_sizes(capacity, spec.fewest_states)
        device = make_device(model, eager, spec, where, sizes, clock, set_up)
        device.padded = size_for or device.padded
        set_up.begin("running the model at each batch size")
        warmed = _warm_up(device, spec, capacity, clock, set_up)
    set_up.begin("setting up")
    tf32 = uses_of_tf32() if isinstance(device, CudaDevice) else None
    return OpenDevice(device, eager, capacity, tuple(warmed), tf32)


def select(spec: EngineSpec) -> torch.device:
    """Make the engine's device current. The launcher has counted the host's GPUs."""
    torch.set_num_threads(spec.server.threads)
    name = spec.device
    if name == "auto" and (spec.server.cuda_graphs or torch.cuda.is_available()):
        name = "cuda"
    if not name.startswith("cuda"):
        return torch.device("cpu")
    if not torch.cuda.is_available():
        flag = "--cuda_graphs True" if spec.server.cuda_graphs else f"--device {name}"
        raise BadInput(f"{flag} needs CUDA, which torch cannot start here; is the driver too old?")
    if name == "cuda":
        name = f"cuda:{spec.index % torch.cuda.device_count()}"
    device = torch.device(name)
    torch.cuda.set_device(device)
    if spec.model.precision == "tf32":
        torch.set_float32_matmul_precision("high")
    return device


def uses_of_tf32() -> tuple[str, ...]:
    """Which operators may run as tf32. Read from torch, since user code may have changed it."""
    backends = {"convolutions": torch.backends.cudnn.conv, "matmuls": torch.backends.cuda.matmul}  # type: ignore[attr-defined]
    return tuple(name for name, backend in backends.items() if backend.fp32_precision == "tf32")


def compiled(
    eager: LoadedModel, spec: EngineSpec, where: torch.device, capacity: int, set_up: SetUp
) -> Model:
    """Compile the model if asked. Refuse it if graphs or compiling would freeze its sampling."""
    has_graphs = spec.server.cuda_graphs and where.type == "cuda"
    if eager.signature.state.has_text and (has_graphs or spec.model.compile != "none"):
        flag = "--cuda_graphs True" if has_graphs else f"--compile {spec.model.compile}"
        raise BadInput(
            f"{flag} cannot take a state with text, since it would keep the example's; leave that "
            "out, or tokenise in the worker and send the tokens"
        )
    if has_graphs or spec.model.compile == "aot":
        states = eager.signature.draw(3, np.random.default_rng(0))
        call = partial(eager_answer, eager, states, where)
        with torch.inference_mode():
            refuse_draws_on_the_host(
                call, eager.generators, has_graphs, spec.model.compile == "aot"
            )
    if spec.model.compile == "none":
        return eager
    set_up.begin("compiling the model", limits.COMPILING_S)
    folder = set_up.scratch / _cache_key(spec, eager, where)
    line = (
        f"compiling {spec.model.model} for {where.type} with --compile {spec.model.compile}; "
        "this may take minutes, and later points and repeats reuse it"
    )
    return compile_model(
        eager, spec.model.compile, where, capacity, folder, lambda: set_up.announce(line)
    )


def _cache_key(spec: EngineSpec, eager: LoadedModel, where: torch.device) -> str:
    """Equal for engines that can use the same compiled code."""
    # A user's function may build another model for each seed; a built-in one keeps its shapes.
    seed = spec.model.seed if spec.model.has_own_model else 0
    model = replace(spec.model, seed=seed, check=True)
    hardware = torch.cuda.get_device_name(where) if where.type == "cuda" else "cpu"
    layouts = eager.signature.state, eager.signature.reply
    key = (spec.run_id, model, layouts, spec.server.threads, hardware)
    return hashlib.sha256(ascii(key).encode()).hexdigest()[:20]


def make_device(
    model: Model,
    eager: Model,
    spec: EngineSpec,
    where: torch.device,
    sizes: list[int],
    clock: Clock,
    set_up: SetUp,
) -> CpuDevice | CudaDevice:
    """Give the model buffers of valid states, and if asked a graph for each size; then check it."""
    # The dry run has already shown that the model takes 3 states, and timing needs two sizes.
    capacity = max(sizes) if spec.server.cuda_graphs else max(*sizes, 3)
    if isinstance(eager, LoadedModel) and eager.module is None:
        where = torch.device("cpu")  # it takes NumPy arrays, and moves them itself
    device: CpuDevice | CudaDevice
    if where.type == "cuda":
        device = CudaDevice(model, capacity, clock, where, pairs=2 if spec.server.overlap else 1)
    else:
        device = (ThreadedCpuDevice if spec.server.overlap else CpuDevice)(model, capacity, clock)
    states = model.signature.draw(capacity, np.random.default_rng(0))
    for pair in device.buffers:
        pair.states[:] = states
    flags = []
    if spec.server.cuda_graphs and isinstance(device, CudaDevice):
        set_up.begin("capturing CUDA graphs")
        device.capture(sizes, set_up.advance)
        flags.append("--cuda_graphs True")
    if spec.server.overlap:
        flags.append("--overlap True")
    if spec.model.compile != "none":
        flags.append(f"--compile {spec.model.compile}")
    if flags:
        set_up.begin("checking the model's answers")
        tolerance = TOLERANCES[spec.model.precision]
        check_answers(
            device, eager, where, capacity, tolerance, " and ".join(flags), set_up.advance
        )
    return device


@torch.inference_mode()
def _largest_quick_batch(
    eager: LoadedModel, spec: EngineSpec, where: torch.device, clock: Clock, set_up: SetUp
) -> int:
    """For a server that was told no size: double the batch while it is quick, small and works."""
    signature, size = eager.signature, 1
    where = torch.device("cpu") if eager.module is None else where
    most = min(spec.grows_to, _GROWN_BYTES // max(signature.state.nbytes, signature.reply.nbytes))

    def takes_ns(states: bytes) -> int:
        start_ns = clock()
        eager_answer(eager, states, where)
        set_up.advance()
        return clock() - start_ns

    while size < most:
        larger = min(2 * size, most)
        states = signature.draw(larger, np.random.default_rng(0))
        try:  # a first call at a size may compile
            if takes_ns(states) > _QUICK_NS and takes_ns(states) > _QUICK_NS:
                break
        except Exception as error:
            size //= 2 if is_out_of_memory(error) else 1  # to leave some memory free
            break
        size = larger
    return max(size, spec.batch_limit)


def _warm_up(
    device: Device, spec: EngineSpec, capacity: int, clock: Clock, set_up: SetUp
) -> list[int]:
    """Run each batch size once, since a first call may plan, compile or load kernels.

    The likeliest sizes go first, until time or memory runs out. Returns the padded sizes that ran.
    """
    if device.name == "cpu" and device.padded is int:  # there, a first call costs little more
        capacity = spec.batch_limit
    sizes = list(range(spec.fewest_states, capacity + 1, spec.fewest_states))
    if spec.expects_full_batches:
        sizes = [sizes[-1], *sizes[:-1]]
    until_ns, warmed = clock() + limits.WARMING_S * 10**9, set[int]()
    for size in sizes:
        if device.padded(size) in warmed:
            continue
        try:
            run_batch(device, size)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            break  # a batch this large may never occur, and if it does, that ends the run
        warmed.add(device.padded(size))
        set_up.advance()
        if clock() >= until_ns:
            break
    return sorted(warmed)


def slots_of(spec: EngineSpec, signature: Signature) -> Slots:
    return Slots(
        observers=spec.clients,
        games=spec.games,
        state_bytes=signature.state.nbytes,
        reply_bytes=signature.reply.nbytes,
        most_states=spec.most_states,
        fewest_states=spec.fewest_states,
    )
