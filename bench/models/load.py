"""Load the model that the settings name onto a device, and find the way to call it that works."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from bench.devices.generators import Generators
from bench.devices.protocol import Model
from bench.environments import wiring
from bench.environments.adapter import EnvAdapter
from bench.errors import BadInput, blaming_memory_on, in_one_line, is_out_of_memory
from bench.models import building, calling, dry_run, preparing
from bench.models.source import Given, Remark, Source
from bench.plan.engine import EngineSpec
from bench.plan.settings import ModelSettings, Point, Tag, names_of
from bench.plan.values import is_model_file
from bench.wire.layout import Signature
from bench.wire.nesting import KeyPath

REDUCED = {"fp16": torch.float16, "bf16": torch.bfloat16}
_MASKED = -1e8  # a value this low stands for minus infinity
_SMALLER = "try --precision bf16, a smaller model or a device with more free memory"


@dataclass(frozen=True)
class LoadedModel(Model):
    module: torch.nn.Module | None  # which `call` calls; None if that takes NumPy arrays instead
    function: Callable[..., Any]  # the user's own: the module, its method or another callable
    generators: Generators
    remarks: tuple[Remark, ...] = ()
    weighted: torch.nn.Module | None = None  # whose `state_dict` has the keys that the user knows
    adapter: EnvAdapter | None = None  # with an environment, for a server's clients
    largest_batch: int | None = None  # 1 if a larger batch would fail or change its replies
    fixed_batch_remedy: str | None = None
    is_quantized: bool = False

    @property
    def parameters(self) -> int | None:
        """How many numbers its weights hold, or None if that cannot be told."""
        if self.module is None:
            return None
        return sum(weights.numel() for weights in self.module.parameters())

    @property
    def notes(self) -> tuple[str, ...]:
        return tuple(remark.text for remark in self.remarks if remark.level == "note")

    @property
    def warnings(self) -> tuple[str, ...]:
        """The warnings and refusals, worded for a benchmark."""
        ends = {"warning": "", "refusal": " As it is, bench.Server would refuse it."}
        return tuple(each.text + ends[each.level] for each in self.remarks if each.level in ends)

    def with_remark(self, *remarks: Remark) -> "LoadedModel":
        return replace(self, remarks=(*self.remarks, *remarks))


def load_model(spec: EngineSpec, device: torch.device, given: Given | None = None) -> LoadedModel:
    """Build the model and find how to call it. Call the result under `torch.inference_mode`."""
    settings = spec.model
    torch.manual_seed(settings.seed)
    with blaming_memory_on("loading the model", "use a smaller model, or free some memory"):
        built = building.build(spec, device, given or Given())
    source, explorers = built.source, set[str]()
    _function_of(source, settings)  # to refuse a model that cannot be called before it is moved
    remarks = list(source.remarks)
    if isinstance(source.model, torch.nn.Module):
        if settings.eval_mode:
            explorers = preparing.parts_that_may_explore(source.model)
            preparing.set_mode(source.model, False)
        remarks += _prepare(source, settings, device)
    else:
        _refuse_what_needs_torch(spec)
        if device.type != "cpu":
            text = "The model is no torch module and picks its own device, shown here as cpu."
            remarks.append(Remark("note", text))
        device = torch.device("cpu")
    model, example = _with_first_example(settings, source, built.examples, device)

    def call(module_copy: torch.nn.Module) -> None:
        _first_that_works(settings, replace(source, model=module_copy), example, device)

    if settings.has_own_model and preparing.explores_only_in_training(
        source.model, explorers, call
    ):
        remarks.append(preparing.EXPLORATION_IS_OFF)
    model = model.with_remark(*remarks)
    if not built.environment:
        return model
    names = source.input_names or calling.parameter_names(model.function)
    signature, adapter, notes = wiring.connect(model.signature, names, *built.environment)
    model = replace(model, signature=signature, adapter=adapter)
    return model.with_remark(*(Remark("note", text) for text in notes))


def _with_first_example(
    settings: ModelSettings, source: Source, examples: list[Any], device: torch.device
) -> tuple[LoadedModel, Any]:
    """The model as called with the first of the examples that it takes, and that example."""
    for example in examples:
        with blaming_memory_on(f"running a batch of {max(dry_run.SIZES)} states", _SMALLER):
            found = _first_that_works(settings, source, example, device)
            is_module = isinstance(source.model, torch.nn.Module)
            for repair in (preparing.rename_devices, preparing.move_plain_tensors):
                if is_module and preparing.is_device_mismatch(found):
                    repair(source.model, device)
                    found = _first_that_works(settings, source, example, device)
        if isinstance(found, LoadedModel):
            return found, example
        error = found
    raise _explained(error, settings, source, example)


def _function_of(source: Source, settings: ModelSettings) -> Callable[..., Any]:
    model = source.model
    method = settings.model_method if settings.has_own_model and not source.state else None
    function: Any = getattr(model, method, None) if method else model
    if method and not callable(function):
        raise BadInput(f"--model_method {method}: {type(model).__name__} has no such method")
    if not callable(function):
        raise BadInput(
            f"{settings.model} must return a torch.nn.Module or another callable, alone or with an "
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


def _prepare(source: Source, settings: ModelSettings, device: torch.device) -> list[Remark]:
    """Give the module its precision, and move it to the device."""
    module, remarks = source.model, []
    if settings.compile != "none" and isinstance(module, torch.jit.ScriptModule):
        raise BadInput(
            f"--compile {settings.compile} cannot look into a TorchScript model; use "
            "--compile none, or save the model with torch.export"
        )
    weighted = source.wrapped if source.state else module
    if settings.precision == "fp16" and (name := _too_large_for_float16(weighted)):
        text = (
            f"The model's `{name}` has values that float16 cannot hold; use --precision bf16. If "
            "infinity does as well there, set --check False."
        )
        remarks += [Remark("refusal", text)] if settings.check else []
    with blaming_memory_on(f"moving the model's weights to {device}", _SMALLER):
        if settings.precision in REDUCED:  # first, so that the device needs room only for these
            weighted.to(REDUCED[settings.precision])
            torch.cuda.empty_cache()  # of weights that were saved on a GPU, and so came to ours
        module.to(device)
    return remarks


def _too_large_for_float16(module: torch.nn.Module) -> str | None:
    for name, tensor in [*module.named_parameters(), *module.named_buffers()]:
        is_set = not torch.nn.parameter.is_lazy(tensor) and tensor.is_floating_point()
        if is_set and (tensor.half().isinf() & tensor.isfinite() & (tensor > _MASKED)).any():
            return name
    return None


def _refuse_what_needs_torch(spec: EngineSpec) -> None:
    values = vars(spec.model) | vars(spec.server)
    for name in names_of(Tag.NEEDS_TORCH):
        value, default = values[name], getattr(Point, name)
        if value != default:
            raise BadInput(
                f"--{name} {value} needs a torch module, which {spec.model.model} is not; "
                f"use --{name} {default}"
            )


def _first_that_works(
    settings: ModelSettings, source: Source, example: Any, device: torch.device
) -> LoadedModel | Exception:
    """The model with the first way of calling it that works, or the most informative error."""
    state, encoded = building.state_of(settings, source, example)
    guesses = list(dry_run.guesses_of_batch_second(state))
    if source.batch_second is not None:
        guesses = [source.batch_second]
    # The model may make float32 tensors of its own. Autocast fixes that, but is no default: it
    # costs time in every operator, and turns off torch's fused transformer.
    autocasts = [False, True] if settings.precision in REDUCED else [False]
    unknown, errors = Signature(state, state, encoded), []
    for autocast, guess in itertools.product(autocasts, guesses):
        try:
            return _try(settings, source, unknown, guess, autocast, device)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            errors.append(error)
    # A BadInput shows that the call itself worked. Otherwise take the simplest call's error.
    return next((error for error in errors if isinstance(error, BadInput)), errors[-len(guesses)])


def _try(
    settings: ModelSettings,
    source: Source,
    unknown: Signature,
    batch_second: frozenset[KeyPath],
    autocast: bool,
    device: torch.device,
) -> LoadedModel:
    module = source.model if isinstance(source.model, torch.nn.Module) else None
    state, function = unknown.state, _function_of(source, settings)
    dtype = reduced = REDUCED.get(settings.precision)
    if not (reduced or settings.has_own_model) and state.fields[0].dtype != "float32":
        dtype = torch.float32  # a built-in model's; a user's gets the state as it is
    if source.state:
        dtype = None
    run = calling.runner(function, state, batch_second, dtype, takes_numpy=module is None)
    if autocast and reduced:
        run = calling.with_autocast(run, device, reduced)
    if source.fixed_batch_remedy:
        run = calling.state_by_state(run)
    outputs = dry_run.dry_run(run, unknown, device, bool(reduced))

    def call_plain(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        return [function(*inputs)]

    is_plain = state.form == outputs.reply.form == "array" and outputs.are_tensors
    is_adapted = reduced or dtype or batch_second or outputs.batch_second or state.has_text
    is_plain &= module is not None and not (is_adapted or source.fixed_batch_remedy)
    keys = module.state_dict() if module is not None else ()
    return LoadedModel(
        call_plain if is_plain else outputs.after(run),
        replace(unknown, reply=outputs.reply),
        module,
        function,
        Generators(function),
        weighted=module if source.wrapped is None else source.wrapped,
        largest_batch=1 if source.fixed_batch_remedy else None,
        fixed_batch_remedy=source.fixed_batch_remedy,
        is_quantized=source.is_quantized or any("_packed_params" in key for key in keys),
    )


def _explained(
    error: Exception, settings: ModelSettings, source: Source, example: Any
) -> Exception:
    """Add a remedy to the error of a model file, whose traceback shows no code of the user's."""
    if isinstance(error, BadInput):
        return error
    if not is_model_file(settings.model):
        if not isinstance(source.model, torch.nn.Module):
            error.add_note(
                "Only a torch module gets tensors, and this model got NumPy arrays. For a "
                "module's method, return the module and set --model_method."
            )
        return error
    remedy = "load it in a function that returns it with an example, as --model FILE.py:NAME"
    if settings.precision in REDUCED:
        remedy = f"try --precision fp32, or {remedy}"
    elif example is None:
        remedy = f"set --state_size and --state_dtype or --env, or {remedy}"
    state = building.state_of(settings, source, example)[0].describe()
    # TorchScript puts its own traceback ahead of the cause.
    cause = (
        str(error).strip().splitlines()[-1] if "TorchScript" in str(error) else in_one_line(error)
    )
    return BadInput(f"{settings.model} fails on a batch of {state}: {cause}; {remedy}")
