"""`--pad_batches`: run a model at only a few batch sizes, since it may compile for each."""

import functools
import sys
from collections.abc import Callable

import torch

from bench.devices.protocol import Model
from bench.models.load import LoadedModel


def should_pad(pad_batches: bool | None, model: LoadedModel) -> bool:
    """By default, a model is padded if it may be a JAX function."""
    if pad_batches is None:
        return model.module is None and "jax" in sys.modules
    return pad_batches


def power_of_two(count: int, unit: int, limit: int) -> int:
    """The padded size of a batch of requests of `unit` states. It stops at the largest batch."""
    return min(unit << (-(-count // unit) - 1).bit_length(), max(limit, count))


def padded(model: Model, size_for: Callable[[int], int]) -> Model:
    """The extra rows repeat the batch's last state, so they can cause no fault of their own."""

    @functools.cache
    def rows_for(count: int, device: torch.device) -> torch.Tensor | None:
        size = size_for(count)
        return torch.arange(size, device=device).clamp(max=count - 1) if size > count else None

    def call(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        count = inputs[0].shape[0]
        rows = rows_for(count, inputs[0].device)
        if rows is None:
            return model.call(inputs)
        return [output[:count] for output in model.call([x.index_select(0, rows) for x in inputs])]

    return Model(call, model.signature)
