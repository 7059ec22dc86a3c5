"""Make the model that a point names, and find the states that it may take."""

import contextlib
import inspect
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.errors import BadInput
from bench.plan.settings import ModelArgs, Point
from bench.plan.values import is_model_file
from bench.serving.layout import Layout
from bench.workload import user_code
from bench.workload.environments import stepping
from bench.workload.environments.actions import Actions
from bench.workload.environments.observations import has_channels_last
from bench.workload.models import networks
from bench.workload.models.files.opening import open_file
from bench.workload.models.source import Given, Source


def build(
    point: Point, model_args: ModelArgs, device: torch.device, given: Given
) -> tuple[Source, list[Any]]:
    """Returns the model, and example states to try in order. None stands for `--state_size`."""
    if not point.env:
        if not point.has_own_model:
            return Source(_built_in(point, point.shape, None)), [None]
        source = _own(point, model_args, device, given)
        return source, [source.example if given.example is None else given.example]
    observations, actions = stepping.describe(point)
    if not point.has_own_model:
        examples = [observations.for_built_in_model(wants_frames=point.model == "tower")]
        source = Source(_built_in(point, examples[0].shape, actions))
    elif (source := _own(point, model_args, device, given)).example is None:
        examples = observations.for_own_model()
    else:
        examples, state = [source.example], Layout.of(source.example)
        unobserved = frozenset(range(len(state.fields))).difference(observations.sources(state))
        source = replace(source, unobserved=unobserved)
    if observations.left_out:
        names = ", ".join(f"`{name}`" for name in observations.left_out)
        note = f"The model does not get the observation's {names}: only arrays of numbers are sent."
        source = replace(source, notes=(*source.notes, note))
    return source, examples


def state_of(point: Point, example: Any) -> tuple[Layout, bytes | None]:
    """The state's layout, and the example encoded."""
    if example is None:
        return Layout.of(np.zeros(point.shape, point.state_dtype)), None
    state = Layout.of(example)
    return state, state.encode([example])


def _built_in(point: Point, shape: tuple[int, ...], actions: Actions | None) -> torch.nn.Module:
    outputs = actions.outputs if actions else point.out_features
    scores = actions is not None and not actions.is_one_choice
    if point.model == "noop":
        return networks.ScoringNoop(outputs) if scores else networks.Noop()
    if point.model == "mlp":
        kind = networks.ScoringMlp if scores else networks.Mlp
        return kind(shape, point.width, point.nlayers, outputs)
    if len(shape) != 3:
        raise BadInput(f"--model tower needs a state of three dimensions, not {shape}")
    channels_last = bool(point.env) and has_channels_last(shape)
    return networks.Tower(shape, point.width, point.nlayers, outputs, channels_last, scores)


def _own(point: Point, model_args: ModelArgs, device: torch.device, given: Given) -> Source:
    if is_model_file(point.model):
        return open_file(point, model_args, device)
    factory = given.factory or user_code.resolve(point.model)
    try:
        with contextlib.suppress(ValueError):  # some callables have no signature
            inspect.signature(factory).bind(**model_args)
    except TypeError as error:
        raise BadInput(f"--model_args do not fit {point.model}: {error}") from None
    built = factory(**model_args)
    return Source(*built) if isinstance(built, tuple) and len(built) == 2 else Source(built)
