"""Build the model that a point names, and learn by a dry run what it takes and returns."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput, is_out_of_memory
from bench.plan.settings import ModelArgs, Point
from bench.serving.devices.protocol import Model
from bench.serving.layout import Field, Layout, Signature
from bench.workload import environment, user_code
from bench.workload.models import networks

REDUCED = {"fp16": torch.float16, "bf16": torch.bfloat16}
DRY_RUN_SIZES = (2, 3)
Run = Callable[[list[torch.Tensor]], Any]


@dataclass(frozen=True)
class LoadedModel(Model):
    module: torch.nn.Module  # which `call` calls

    @property
    def parameters(self) -> int | None:
        """How many numbers its weights hold, or None if that cannot be told."""
        return sum(weights.numel() for weights in self.module.parameters())


def load_model(point: Point, model_args: ModelArgs | None, device: torch.device) -> LoadedModel:
    """The caller runs the result under `torch.inference_mode`."""
    torch.manual_seed(point.seed)
    module, example = _build(point, model_args or {})
    if example is None:
        state, encoded = Layout.of(np.zeros(point.shape, point.state_dtype)), None
    else:
        state = Layout.of(example)
        encoded = state.encode([example])
    module = module.eval().to(device)
    dtype = reduced = REDUCED.get(point.precision)
    if reduced:
        module = module.to(reduced)
    elif ":" not in point.model and state.fields[0].dtype != "float32":
        dtype = torch.float32  # a built-in model's; a user's gets the state as it is
    run, unknown = _runner(module, state, dtype), Signature(state, state, encoded)
    try:
        reply = _dry_run(run, unknown, device, bool(reduced))
    except RuntimeError as error:
        if not reduced or is_out_of_memory(error):
            raise
        # The model may make float32 tensors of its own. Autocast mends that, but is no default:
        # it costs time in every operator, and turns off torch's fused transformer.
        run = _with_autocast(run, device, reduced)
        reply = _dry_run(run, unknown, device, reduced=True)
    keys = [field.key for field in reply.fields]

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        output = run(inputs)
        return [output] if keys[0] is None else [output[key] for key in keys]

    def call_plain(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [module(*inputs)]

    is_plain = state.form == reply.form == "array" and not dtype
    return LoadedModel(call_plain if is_plain else call, Signature(state, reply, encoded), module)


def draw_inputs(signature: Signature, size: int, device: torch.device) -> list[torch.Tensor]:
    """A batch of valid states, and the same one every time."""
    rows = np.frombuffer(signature.draw(size, np.random.default_rng(0)), signature.state.dtype)
    return [torch.from_numpy(column.copy()).to(device) for column in signature.state.columns(rows)]


def _build(point: Point, model_args: ModelArgs) -> tuple[torch.nn.Module, Any]:
    example, actions = environment.describe(point) if point.env else (None, point.out_features)
    if ":" in point.model:
        module, own_example = _users_model(point.model, model_args)
        return module, example if own_example is None else own_example
    if point.model == "noop":
        return networks.Noop(), example
    shape = point.shape if example is None else np.shape(example)
    if point.model == "tower" and len(shape) != 3:
        raise BadInput(f"--model tower needs a state of three dimensions, not {shape}")
    kind = networks.Tower if point.model == "tower" else networks.Mlp
    return kind(shape, point.width, point.nlayers, actions), example


def _users_model(reference: str, model_args: ModelArgs) -> tuple[torch.nn.Module, Any]:
    factory = user_code.resolve(reference)
    try:
        with contextlib.suppress(ValueError):  # some callables have no signature
            inspect.signature(factory).bind(**model_args)
    except TypeError as error:
        raise BadInput(f"--model_args do not fit {reference}: {error}") from None
    built = factory(**model_args)
    module, example = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
    if not isinstance(module, torch.nn.Module):
        raise BadInput(
            f"{reference} must return a torch.nn.Module or (module, example), "
            f"not {type(module).__name__}"
        )
    return module, example


def _runner(module: torch.nn.Module, state: Layout, dtype: torch.dtype | None) -> Run:
    """With `dtype`, floating-point states are cast to it."""
    keys = [field.key for field in state.fields]

    def run(inputs: list[torch.Tensor]) -> Any:
        if dtype:
            inputs = [x.to(dtype) if x.is_floating_point() else x for x in inputs]
        return module(inputs[0]) if keys[0] is None else module(**dict(zip(keys, inputs)))

    return run


def _with_autocast(run: Run, device: torch.device, dtype: torch.dtype) -> Run:
    def run_with_autocast(inputs: list[torch.Tensor]) -> Any:
        with torch.autocast(device.type, dtype, cache_enabled=False):
            return run(inputs)

    return run_with_autocast


def _dry_run(run: Run, signature: Signature, device: torch.device, reduced: bool) -> Layout:
    """Two sizes, so that another dimension cannot pass for the batch by coincidence."""
    layouts = []
    for size in DRY_RUN_SIZES:
        inputs = draw_inputs(signature, size, device)
        with torch.inference_mode():
            layouts.append(_reply_layout(run(inputs), size, reduced))
    if layouts[0] != layouts[1]:
        first, second = (layout.describe() for layout in layouts)
        raise BadInput(f"the model's reply depends on the batch size: {first}, then {second}")
    return layouts[0]


def _reply_layout(output: Any, size: int, reduced: bool) -> Layout:
    form: Any = "array"
    items = [(None, output)]
    if isinstance(output, Mapping):
        form, items = "dict", list(output.items())
    elif isinstance(output, tuple | list):
        form, items = "tuple", list(enumerate(output))  # type: ignore[arg-type]
    fields = []
    for key, value in items:
        name = "the model's output" + ("" if key is None else f" {key!r}")
        if not isinstance(value, torch.Tensor):
            raise BadInput(
                f"{name} is {type(value).__name__}; "
                "return a tensor, or a flat tuple or dict of them"
            )
        if value.shape[:1] != (size,) or not value.numel():
            raise BadInput(
                f"{name} is not batch-first: a batch of {size} gave shape {tuple(value.shape)}"
            )
        # NumPy has no bfloat16, and a worker should not have to know the agent's precision.
        widen = value.dtype == torch.bfloat16 or (reduced and value.dtype == torch.float16)
        dtype = "float32" if widen else str(value.dtype).removeprefix("torch.")
        fields.append(Field(key, dtype, tuple(value.shape[1:])))
    if not fields:
        raise BadInput("the model returns nothing")
    return Layout(form, tuple(fields))
