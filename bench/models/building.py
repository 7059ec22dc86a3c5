"""Make the model that the settings name, and find the states that it may take."""

import contextlib
import importlib.util
import inspect
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import structs

from bench.environments import stepping
from bench.environments.adapter import Actions
from bench.environments.observations import Observations, has_channels_last
from bench.errors import BadInput, in_one_line, is_out_of_memory
from bench.models import networks
from bench.models.files import onnx_file, sb3_file, torch_files
from bench.models.source import Given, SavedModel, Source
from bench.plan import rules, user_code
from bench.plan.engine import EngineSpec
from bench.plan.model_args import for_the_call
from bench.plan.settings import ModelArgs, ModelSettings
from bench.plan.values import is_model_file
from bench.wire.layout import Layout

_LIBRARIES = {".zip": "stable_baselines3", ".onnx": "onnxruntime"}
_KINDS = {
    ".zip": "a stable-baselines3 model",
    ".onnx": "an ONNX model",
    ".pt2": "a program from torch.export.save",
}


@dataclass(frozen=True)
class Built:
    source: Source
    examples: list[Any]  # the states to try, in order; None stands for `--state_size`
    environment: tuple[Observations, Actions] | None = None


def build(spec: EngineSpec, device: torch.device, given: Given) -> Built:
    settings = user_code.anchored(spec.model)
    environment = stepping.describe(settings.env, settings.seed) if settings.env else None
    if settings.has_own_model:
        source = _own(structs.replace(spec, model=settings), device, given)
        example = source.example if given.example is None else given.example
        if settings.example and given.example is None:
            example = named_example(settings)
        if example is None and not source.state:
            example = given.usual_example
        if environment and example is None:
            return Built(source, environment[0].for_own_model(), environment)
        return Built(source, [example], environment)
    if not environment:
        return Built(Source(_built_in(settings, settings.shape, None)), [None])
    observations, actions = environment
    example = observations.for_built_in_model(wants_frames=settings.model == "tower")
    return Built(Source(_built_in(settings, example.shape, actions)), [example], environment)


def named_example(settings: ModelSettings) -> Any:
    """The state that `--example` gives, or None without that flag."""
    if not settings.example:
        return None
    function = user_code.resolve(settings.example)
    try:
        inspect.signature(function).bind()
    except TypeError as error:
        raise BadInput(f"--example {settings.example} must take no arguments: {error}") from None
    if (example := function()) is None:
        raise BadInput(f"--example {settings.example} must return one state, but returns None")
    if isinstance(example, tuple) and any(map(callable, example)):
        raise BadInput(f"--example {settings.example} returns a model too, so give it as --model")
    return example


def state_of(settings: ModelSettings, source: Source, example: Any) -> tuple[Layout, bytes | None]:
    """The state's layout, and the example encoded."""
    shown = np.zeros(settings.shape, settings.state_dtype) if example is None else example
    state = source.state or Layout.of(shown)
    rules.check_example(state.data_bytes)
    encoded = None if example is None else state.encode([example])
    if settings.precision == "fp16" and not source.state:
        halved = (replace(f, runs_as_float16="float" in f.dtype) for f in state.fields)
        state = replace(state, fields=tuple(halved))
    return state, encoded


def _built_in(
    settings: ModelSettings, shape: tuple[int, ...], actions: Actions | None
) -> torch.nn.Module:
    outputs = actions.outputs if actions else settings.out_features
    scores = actions is not None and not actions.is_one_choice
    if settings.model == "noop":
        return networks.Noop(outputs if scores else None)
    if settings.model == "mlp":
        return networks.Mlp(shape, settings.width, settings.nlayers, outputs, scores)
    if len(shape) != 3:
        raise BadInput(f"--model tower needs a state of three dimensions, not {shape}")
    channels_last = bool(settings.env) and has_channels_last(shape)
    return networks.Tower(shape, settings.width, settings.nlayers, outputs, channels_last, scores)


def _own(spec: EngineSpec, device: torch.device, given: Given) -> Source:
    settings, model_args = spec.model, for_the_call(spec.model_args)
    if is_model_file(settings.model):
        return _open_file(spec, model_args, device)
    factory = given.factory or user_code.resolve(settings.model)
    try:
        with contextlib.suppress(ValueError):  # some callables have no signature
            inspect.signature(factory).bind(**model_args)
    except TypeError as error:
        remedy = "; if it is the model itself, pass example= with it" if given.factory else ""
        raise BadInput(f"--model_args do not fit {settings.model}: {error}{remedy}") from None
    built = factory(**model_args)
    if isinstance(built, SavedModel):
        return sb3_file.read_saved(built, settings.model_method)
    return Source(*built) if isinstance(built, tuple) and len(built) == 2 else Source(built)


def _open_file(spec: EngineSpec, model_args: ModelArgs, device: torch.device) -> Source:
    """Choose the reader by the file's suffix, and turn its failures into one line."""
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
