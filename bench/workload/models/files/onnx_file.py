"""An `.onnx` file, run by ONNX Runtime."""

from pathlib import Path
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.plan.settings import Point
from bench.workload.models.source import Source

_DTYPES = {"float": "float32", "double": "float64"}  # the others have NumPy's names
_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ONLY_FATAL = 4  # its errors are raised as well as logged


def read(path: Path, point: Point, device: torch.device) -> Source:
    """Several inputs make a dict state, and several outputs a dict reply, by their names."""
    session = _open(path, point, device)
    inputs, outputs = session.get_inputs(), [each.name for each in session.get_outputs()]
    example, batch_second = {}, set()
    for each in inputs:
        free = [i for i, size in enumerate(each.shape) if not isinstance(size, int)]
        if not free or free[0] > 1:
            raise BadInput(
                f"{path.name} has a fixed batch size: its input {each.name!r} is {each.shape}; "
                "export it with dynamic_shapes or dynamic_axes for the batch"
            )
        if len(free) > 1 and len(inputs) > 1:
            raise BadInput(
                f"{path.name} leaves the size of its input {each.name!r} open, {each.shape}; run "
                "it in a function that returns it with an example, as --model FILE.py:NAME"
            )
        if free[0] == 1:
            batch_second.add((each.name,) if len(inputs) > 1 else ())
        if len(free) == 1:
            dtype = each.type.removeprefix("tensor(").removesuffix(")")
            shape = [size for size in each.shape if isinstance(size, int)]
            # A mask that allows nothing may be no valid state.
            example[each.name] = np.full(shape, dtype == "bool", _DTYPES.get(dtype, dtype))
    only_input = inputs[0].name if len(inputs) == 1 else None

    def run(state: Any, /) -> Any:
        answers = session.run(None, {only_input: state} if only_input else state)
        return answers[0] if len(outputs) == 1 else dict(zip(outputs, answers))

    notes = (f"ONNX Runtime ran the model with its {session.get_providers()[0]}.",)
    return Source(
        run,
        example.get(only_input) if only_input else example,
        frozenset(batch_second),
        notes=notes if device.type == "cuda" else (),
    )


def _open(path: Path, point: Point, device: torch.device) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = point.threads, _ONLY_FATAL
    providers: list[Any] = [_CPU]
    if device.type == "cuda" and _CUDA in onnxruntime.get_available_providers():
        providers.insert(0, (_CUDA, {"device_id": device.index}))
    session = onnxruntime.InferenceSession(str(path), options, providers)
    if device.type == "cuda" and "cuda" in point.device and _CUDA not in session.get_providers():
        raise BadInput(
            f"--device {point.device}: ONNX Runtime cannot use CUDA here; "
            "pip install onnxruntime-gpu, or use --device cpu"
        )
    return session
