"""Load the model that a point names onto a device, and find the way to call it that works."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench.errors import BadInput, in_one_line, is_out_of_memory
from bench.plan.model_args import for_the_call
from bench.plan.settings import ModelArgs, Point
from bench.plan.values import is_model_file
from bench.serving.devices.protocol import Model
from bench.serving.layout import Signature
from bench.serving.nesting import KeyPath, named
from bench.workload import user_code
from bench.workload.models import building, calling, dry_run
from bench.workload.models.source import Given, Source

REDUCED = {"fp16": torch.float16, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class LoadedModel(Model):
    module: torch.nn.Module | None  # which `call` calls; None if that takes NumPy arrays instead
    notes: tuple[str, ...] = ()  # for the user
    weighted: torch.nn.Module | None = None  # whose `state_dict` has the keys that the user knows

    @property
    def parameters(self) -> int | None:
        """How many numbers its weights hold, or None if that cannot be told."""
        if self.module is None:
            return None
        return sum(weights.numel() for weights in self.module.parameters())


def load_model(
    point: Point, model_args: ModelArgs | None, device: torch.device, given: Given | None = None
) -> LoadedModel:
    """The caller runs the result under `torch.inference_mode`."""
    torch.manual_seed(point.seed)
    anchored = user_code.anchored(point)
    source, examples = building.build(anchored, for_the_call(model_args), device, given or Given())
    function = _function_of(source.model, point)
    notes = source.notes
    if isinstance(source.model, torch.nn.Module):
        _prepare(source.model, point, device)
    else:
        _refuse_what_needs_torch(point)
        if device.type != "cpu":
            notes += ("The model is no torch module and picks its own device, shown here as cpu.",)
        device = torch.device("cpu")
    for example in examples:
        found = _first_that_works(point, source, function, example, device)
        if isinstance(found, LoadedModel):
            _check_carried(found.signature)
            weighted = found.module if source.wrapped is None else source.wrapped
            return replace(found, notes=notes, weighted=weighted)
        error = found
    raise _explained(error, point, source, example)


def _function_of(model: Any, point: Point) -> Callable[..., Any]:
    method = point.model_method if point.has_own_model else None
    function: Any = getattr(model, method, None) if method else model
    if method and not callable(function):
        raise BadInput(f"--model_method {method}: {type(model).__name__} has no such method")
    if not callable(function):
        raise BadInput(
            f"{point.model} must return a torch.nn.Module or another callable, alone or with an "
            f"example, not {type(model).__name__}; to call a method of it, set --model_method"
        )
    is_module = isinstance(model, torch.nn.Module) and not isinstance(model, torch.jit.ScriptModule)
    if is_module and not method and model.forward.__name__ == "_forward_unimplemented":
        own = [
            name for name, item in vars(type(model)).items() if callable(item) and name[0] != "_"
        ]
        raise BadInput(
            f"{type(model).__name__} has no forward; name the method to call with --model_method"
            + (f", such as {' or '.join(own)}" if own else "")
        )
    return function


def _prepare(module: torch.nn.Module, point: Point, device: torch.device) -> None:
    if point.compile != "none" and isinstance(module, torch.jit.ScriptModule):
        raise BadInput(
            f"--compile {point.compile} cannot look into a TorchScript model; use --compile none, "
            "or save the model with torch.export"
        )
    try:
        module.eval()
    except Exception:  # an exported module refuses, and an agent's `train` may mean learning
        for part in module.modules():
            part.training = False
    module.to(device)
    if point.precision in REDUCED:
        module.to(REDUCED[point.precision])


def _refuse_what_needs_torch(point: Point) -> None:
    for name in ("compile", "cuda_graphs", "precision"):
        value, default = getattr(point, name), getattr(Point, name)
        if value != default:
            raise BadInput(
                f"--{name} {value} needs a torch module, which {point.model} is not; "
                f"use --{name} {default}"
            )


def _first_that_works(
    point: Point, source: Source, function: Callable[..., Any], example: Any, device: torch.device
) -> LoadedModel | Exception:
    """Or the error that says the most."""
    state, encoded = building.state_of(point, example)
    if point.precision == "fp16":
        halved = (replace(f, runs_as_float16="float" in f.dtype) for f in state.fields)
        state = replace(state, fields=tuple(halved))
    guesses = list(dry_run.guesses_of_batch_second(state))
    if source.batch_second is not None:
        guesses = [source.batch_second]
    # The model may make float32 tensors of its own. Autocast mends that, but is no default: it
    # costs time in every operator, and turns off torch's fused transformer.
    autocasts = [False, True] if point.precision in REDUCED else [False]
    unknown, errors = Signature(state, state, encoded), []
    for autocast, guess in itertools.product(autocasts, guesses):
        try:
            return _try(point, source, function, unknown, guess, autocast, device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
    # Our own objection shows that the call went through. Else take that of the plainest call.
    return next((error for error in errors if isinstance(error, BadInput)), errors[-len(guesses)])


def _try(
    point: Point,
    source: Source,
    function: Callable[..., Any],
    unknown: Signature,
    batch_second: frozenset[KeyPath],
    autocast: bool,
    device: torch.device,
) -> LoadedModel:
    module = source.model if isinstance(source.model, torch.nn.Module) else None
    state = unknown.state
    dtype = reduced = REDUCED.get(point.precision)
    if not (reduced or point.has_own_model) and state.fields[0].dtype != "float32":
        dtype = torch.float32  # a built-in model's; a user's gets the state as it is
    run = calling.runner(function, state, batch_second, dtype, takes_numpy=module is None)
    if autocast and reduced:
        run = calling.with_autocast(run, device, reduced)
    outputs = dry_run.dry_run(run, unknown, device, bool(reduced))
    names = source.input_names or calling.parameter_names(function)
    pairs = dry_run.namesakes(state, outputs.reply, names)
    carried = tuple((fed, output) for fed, output in pairs if fed in source.unobserved)
    signature = replace(unknown, reply=outputs.reply, carried=carried)

    def call_plain(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [function(*inputs)]

    is_plain = state.form == outputs.reply.form == "array" and outputs.are_tensors
    if is_plain and module is not None and not (dtype or batch_second or outputs.batch_second):
        return LoadedModel(call_plain, signature, module)
    return LoadedModel(outputs.after(run), signature, module)


def _check_carried(signature: Signature) -> None:
    for state_index, reply_index in signature.carried:
        fed, output = signature.state.fields[state_index], signature.reply.fields[reply_index]
        if fed.shape != output.shape:
            raise BadInput(
                f"{named('the output', output.path)} is fed back to its input, but has "
                f"shape {output.shape} for each state, and the input {fed.shape}; rename one"
            )


def _explained(error: Exception, point: Point, source: Source, example: Any) -> Exception:
    """The traceback of a user's own code says enough, but a file's has no line of theirs in it."""
    if isinstance(error, BadInput):
        return error
    if not is_model_file(point.model):
        if not isinstance(source.model, torch.nn.Module):
            error.add_note(
                "Only a torch module gets tensors, and this model got NumPy arrays. For a "
                "module's method, return the module and set --model_method."
            )
        return error
    remedy = "load it in a function that returns it with an example, as --model FILE.py:NAME"
    if point.precision in REDUCED:
        remedy = f"try --precision fp32, or {remedy}"
    elif example is None:
        remedy = f"set --state_size and --state_dtype or --env, or {remedy}"
    state = building.state_of(point, example)[0].describe()
    # TorchScript puts its own traceback ahead of the cause.
    cause = (
        str(error).strip().splitlines()[-1] if "TorchScript" in str(error) else in_one_line(error)
    )
    return BadInput(f"{point.model} fails on a batch of {state}: {cause}; {remedy}")
