"""Choose the reader for a saved model by its suffix, and turn its failures into one line."""

import importlib.util
import warnings
from pathlib import Path

import torch

from bench.errors import BadInput, in_one_line, is_out_of_memory
from bench.models.files import onnx_file, sb3_file, torch_files
from bench.models.source import Source
from bench.plan.engine import EngineSpec
from bench.plan.settings import ModelArgs

_LIBRARIES = {".zip": "stable_baselines3", ".onnx": "onnxruntime"}
_KINDS = {
    ".zip": "a stable-baselines3 model",
    ".onnx": "an ONNX model",
    ".pt2": "a program from torch.export.save",
}


def open_file(spec: EngineSpec, model_args: ModelArgs, device: torch.device) -> Source:
    path = Path(spec.model.model)
    suffix = path.suffix.lower()
    library = _LIBRARIES.get(suffix)
    if library and not importlib.util.find_spec(library):
        package = library.replace("_", "-")
        raise BadInput(f"--model {path.name} needs {package}: pip install {package}")
    allowed = sb3_file.ARGUMENTS if suffix == ".zip" else ()
    if unknown := sorted(model_args.keys() - set(allowed)):
        takes = " or ".join(allowed) or "none"
        raise BadInput(f"--model_args has {unknown[0]}, but a {suffix} file takes {takes}")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # every process would repeat them
            if suffix == ".zip":
                return sb3_file.read(path, spec.model.model_method, model_args)
            if suffix == ".onnx":
                return onnx_file.read(path, spec, device)
            if suffix == ".pt2":
                return torch_files.read_exported(path, device)
            return torch_files.read_saved(path, device)
    except Exception as error:
        if isinstance(error, BadInput) or is_out_of_memory(error):
            raise
        kind = _KINDS.get(suffix, "a TorchScript or pickled module")
        raise BadInput(f"{path.name} cannot be read as {kind}: {in_one_line(error)}") from None
