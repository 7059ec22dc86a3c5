"""Build the model that a point names, and learn by a dry run what it takes and returns."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.plan.settings import ModelArgs, Point
from bench.serving.devices.protocol import Model
from bench.serving.layout import Field, Layout, Signature
from bench.workload import environment, user_code
from bench.workload.models import networks

PRECISIONS = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
DRY_RUN_SIZES = (2, 3)


def load_model(point: Point, model_args: ModelArgs | None, device: torch.device) -> Model:
    """The caller runs the result under `torch.inference_mode`."""
    torch.manual_seed(point.seed)
    module, example = _build(point, model_args or {})
    if example is None:
        state, encoded = Layout.of(np.zeros(point.shape, point.state_dtype)), None
    else:
        state = Layout.of(example)
        encoded = state.encode([example])
    dtype = PRECISIONS[point.precision]
    module = module.eval().to(device)
    if dtype != torch.float32:
        module = module.to(dtype)
    # A built-in model is float32 whatever the state is; a user's gets the state as it is.
    is_cast = dtype != torch.float32 or (
        ":" not in point.model and state.fields[0].dtype != "float32"
    )
    run = _runner(module, state, dtype if is_cast else None, device)
    unknown = Signature(state, state, encoded)
    reply = _dry_run(run, unknown, device, reduced=dtype != torch.float32)
    keys = [field.key for field in reply.fields]

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        output = run(inputs)
        return [output] if keys[0] is None else [output[key] for key in keys]

    def call_plain(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [module(*inputs)]

    is_plain = state.form == reply.form == "array" and not is_cast
    return Model(call_plain if is_plain else call, Signature(state, reply, encoded))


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


def _runner(
    module: torch.nn.Module, state: Layout, dtype: torch.dtype | None, device: torch.device
) -> Callable[[list[torch.Tensor]], Any]:
    keys = [field.key for field in state.fields]

    def run(inputs: list[torch.Tensor]) -> Any:
        return module(inputs[0]) if keys[0] is None else module(**dict(zip(keys, inputs)))

    def run_cast(inputs: list[torch.Tensor]) -> Any:
        # The weights are cast once. Autocast covers the float32 that a model makes on its own.
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            return run([x.to(dtype) if x.is_floating_point() else x for x in inputs])

    return run if dtype is None else run_cast


def _dry_run(
    run: Callable[[list[torch.Tensor]], Any],
    signature: Signature,
    device: torch.device,
    reduced: bool,
) -> Layout:
    """Two sizes, so that another dimension cannot pass for the batch by coincidence."""
    layouts = []
    for size in DRY_RUN_SIZES:
        rows = np.frombuffer(signature.draw(size, np.random.default_rng(0)), signature.state.dtype)
        inputs = [torch.from_numpy(c.copy()).to(device) for c in signature.state.columns(rows)]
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
