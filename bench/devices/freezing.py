"""Refuse to freeze a model's random numbers.

A CUDA graph replays only the GPU's work, and an exported program only torch's operators. Any other
draw is made once, so the model would explore always at some batch sizes, and never at the others.
"""

from collections.abc import Callable
from typing import Any

import torch

from bench.devices.generators import Generators
from bench.errors import BadInput

_REMEDY = "Draw with torch on the state's device, as in torch.rand(len(x), device=x.device)"


def refuse_draws_on_the_host(
    call: Callable[[], object], generators: Generators, has_graphs: bool, is_exported: bool
) -> None:
    """`call` makes one plain call of the model."""
    if not (has_graphs or is_exported):
        return
    drawn = generators.drawn_by(call)
    if has_graphs and not all(map(_is_on_a_gpu, drawn)):
        raise BadInput(
            "the model draws random numbers on the CPU, and with --cuda_graphs True each CUDA "
            f"graph would repeat one draw for ever. {_REMEDY}, or use --cuda_graphs False"
        )
    if is_exported and not all(isinstance(each, torch.Generator) for each in drawn):
        raise BadInput(
            "the model draws random numbers outside torch, and --compile aot would repeat one draw "
            f"for ever. {_REMEDY}, or use --compile inductor"
        )


def _is_on_a_gpu(generator: Any) -> bool:
    return isinstance(generator, torch.Generator) and generator.device.type == "cuda"
