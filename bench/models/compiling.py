"""`--compile`: the same model through torch.compile, or through torch.export and AOTInductor."""

import atexit
import contextlib
import fcntl
import io
import logging
import os
import re
import shutil
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from unittest import mock

import psutil
import torch

from bench.devices.protocol import Model
from bench.errors import BadInput, is_out_of_memory
from bench.models.dry_run import draw_inputs
from bench.models.load import LoadedModel
from bench.plan import user_code

Call = Callable[[list[torch.Tensor]], list[torch.Tensor]]
# Kernels work for any batch size, but are tuned for the one that they were traced with.
_TRACED_SIZE, _MOST_TRACED_BYTES = 32, 256 << 20
_UNPACKED_IN_TMP = re.compile(r"(/tmp/\w{6})/model/data/aotinductor/")


class _Flat(torch.nn.Module):
    """Tensors in and a tuple of tensors out, which is the form that both compilers take."""

    def __init__(self, model: LoadedModel) -> None:
        super().__init__()
        self.module, self._call = model.module, model.call

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(list(inputs)))


def has_cuda_toolkit() -> bool:
    """Whether AOTInductor would find the toolkit. This may start CUDA, and break later forks."""
    from torch.utils import cpp_extension

    home = cpp_extension.ROCM_HOME if torch.version.hip else cpp_extension.CUDA_HOME
    # A container with only CUDA's runtime has that folder too.
    header = "hip/hip_runtime.h" if torch.version.hip else "cuda_runtime.h"
    patterns = f"include/{header}", f"targets/*/include/{header}"
    return home is not None and any(list(Path(home).glob(pattern)) for pattern in patterns)


def compile_model(
    model: LoadedModel,
    how: str,
    device: torch.device,
    capacity: int,
    saved: Path,
    on_first: Callable[[], object],
) -> Model:
    """`saved` is a folder for this model alone, through which processes share one compilation.

    `on_first` is called by the process that has to do it.
    """
    for folder in (saved.parent, saved):  # what is loaded from there runs, so keep others out
        folder.mkdir(0o700, exist_ok=True)
    size = max(min(_TRACED_SIZE, _MOST_TRACED_BYTES // model.signature.state.nbytes), 2)
    with _explaining(how), (saved / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (saved / "done").exists():
            on_first()
        if how == "aot":
            call = _ahead_of_time(model, size, device, saved)
        else:
            call = _just_in_time(model, size, device, capacity)
        (saved / "done").touch()
    return Model(call, model.signature)


def _just_in_time(model: LoadedModel, size: int, device: torch.device, capacity: int) -> Call:
    """Each process traces the model again, and finds the kernels in torch's own cache."""
    # By default, torch goes back to eager calls after a few recompilations, with only a log line.
    torch._dynamo.config.fail_on_recompile_limit_hit = True
    compiled = torch.compile(model.call)
    with torch.inference_mode():
        inputs = draw_inputs(model.signature, size, device)
        for tensor in inputs:
            torch._dynamo.mark_dynamic(tensor, 0)
        compiled(inputs)
        # Torch compiles batch 1 apart, and may do so for the sizes past some threshold.
        for other in [*(1 << bit for bit in range(capacity.bit_length())), capacity]:
            compiled(draw_inputs(model.signature, other, device))
    return compiled


def _ahead_of_time(model: LoadedModel, size: int, device: torch.device, saved: Path) -> Call:
    flat, package = _Flat(model), saved / "model.pt2"
    if not (saved / "done").exists():
        inputs = tuple(draw_inputs(model.signature, size, device))
        batch_first = tuple({0: torch.export.Dim.DYNAMIC} for _ in inputs)
        with torch.no_grad():
            program = torch.export.export(flat, inputs, dynamic_shapes=(batch_first,))
            torch._inductor.aoti_compile_and_package(
                program,
                package_path=str(package),
                inductor_configs={"always_keep_tensor_constants": True},
            )
    with _unpacking_into(saved):
        # A CUDA graph can capture only the single-threaded runner.
        index = -1 if device.index is None else device.index
        loaded = torch._inductor.aoti_load_package(
            package, run_single_threaded=True, device_index=index
        )
    # The process that compiled it may have had other weights. It reads ours in place, so it
    # follows an update of them, even inside a CUDA graph.
    own = {name: _tensor_named(flat, name) for name in loaded.get_constant_fqns()}
    weights = {name: tensor for name, tensor in own.items() if tensor is not None}
    loaded.load_constants(weights, check_full_update=False, user_managed=True)
    run = loaded.loader.boxed_run  # calling `loaded` would cost more than a small model does

    def call(inputs: list[torch.Tensor], kept_alive: object = weights) -> list[torch.Tensor]:
        return run(list(inputs))  # it empties the list that it gets

    return call


@contextlib.contextmanager
def _unpacking_into(folder: Path) -> Iterator[None]:
    """Torch unpacks a package into a temporary folder, which our processes would leave behind.

    Torch 2.11 ignores TMPDIR, so its folder is found by the library that was loaded from it.
    """

    def unpacked() -> set[str]:
        maps = psutil.Process().memory_maps() if psutil.LINUX else []
        paths = (each.path for each in maps)
        return {found[1] for path in paths if (found := _UNPACKED_IN_TMP.match(path))}

    before = unpacked()
    with mock.patch.dict(os.environ, TMPDIR=str(folder)):
        yield
    for stray in unpacked() - before:
        atexit.register(shutil.rmtree, stray, ignore_errors=True)


def _tensor_named(module: torch.nn.Module, name: str) -> torch.Tensor | None:
    found: object = module
    for part in name.split("."):
        found = getattr(found, part, None)
    return found.detach() if isinstance(found, torch.Tensor) else None


@contextlib.contextmanager
def _explaining(how: str) -> Iterator[None]:
    """Turn the compiler's pages of errors and warnings into its cause."""
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        lines = [line.strip() for line in str(error).splitlines() if line.strip()]
        other = "--compile inductor, which allows more, or " if how == "aot" else ""
        raise BadInput(
            f"--compile {how} cannot compile the model: {type(error).__name__}: "
            f"{' '.join(lines[:2])[:400]}{_place_in_model(error)} Try {other}--compile none."
        ) from None
    finally:
        logging.disable(logging.NOTSET)


def _place_in_model(error: BaseException) -> str:
    """The last line of the user's code that the error passed through."""
    line = user_code.last_own_line(error)
    return f" (at {line.filename}, line {line.lineno}: {line.line})." if line else "."
