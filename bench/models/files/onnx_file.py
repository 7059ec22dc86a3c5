"""An `.onnx` file, run by ONNX Runtime."""

import mmap
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.models.calling import batch_axis
from bench.models.source import Remark, Source
from bench.plan.engine import EngineSpec

_DTYPES = {"float": "float32", "double": "float64"}  # the others have NumPy's names
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_EXPORT_AGAIN = (
    "export it with an example batch of 2 or more, and dynamic_shapes or dynamic_axes for the batch"
)
_ONLY_FATAL = 4  # its errors are raised as well as logged


def read(path: Path, spec: EngineSpec, device: torch.device) -> Source:
    """Several inputs make a dict state, and several outputs a dict reply, by their names."""
    session = _open(path, spec, device)
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    example, batch_second, is_fixed = {}, set(), False
    for each in inputs:
        axis, has_one_row = batch_axis(each.shape, path.name, each.name, _EXPORT_AGAIN)
        is_fixed |= has_one_row
        shape = [size for i, size in enumerate(each.shape) if i != axis]
        is_open = not all(isinstance(size, int) for size in shape)
        if is_open and len(inputs) > 1:
            raise BadInput(
                f"{path.name} leaves the size of its input {each.name!r} open, {each.shape}; run "
                "it in a function that returns it with an example, as --model FILE.py:NAME"
            )
        if axis == 1:
            batch_second.add((each.name,) if len(inputs) > 1 else ())
        if not is_open:
            dtype = each.type.removeprefix("tensor(").removesuffix(")")
            # A mask that allows nothing may be no valid state.
            example[each.name] = np.full(shape, dtype == "bool", _DTYPES.get(dtype, dtype))
    only_input = inputs[0].name if len(inputs) == 1 else None

    def run(state: Any, /) -> Any:
        answers = session.run(None, {only_input: state} if only_input else state)
        return answers[0] if len(outputs) == 1 else dict(zip(outputs, answers))

    note = Remark("note", f"ONNX Runtime ran the model with its {session.get_providers()[0]}.")
    return Source(
        run,
        example.get(only_input) if only_input else example,
        frozenset(batch_second),
        remarks=(note,) if device.type == "cuda" else (),
        fixed_batch_remedy=_EXPORT_AGAIN if is_fixed else None,
        is_quantized=_is_quantized_dynamically(path),
    )


def _is_quantized_dynamically(path: Path) -> bool:
    """The file names its operators as plain text."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return content.find(b"DynamicQuantize") >= 0


def _open(path: Path, spec: EngineSpec, device: torch.device) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = spec.server.threads, _ONLY_FATAL
    providers: list[Any] = [_CPU]
    if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": device.index, "use_tf32": 0}))  # on by default
    session = onnxruntime.InferenceSession(str(path), options, providers)
    must_use_cuda = device.type == "cuda" and "cuda" in spec.server.device
    if must_use_cuda and _CUDA not in session.get_providers():
        raise BadInput(
            f"--device {spec.server.device}: ONNX Runtime cannot use CUDA here; "
            "pip install onnxruntime-gpu, or use --device cpu"
        )
    return session
