"""A model as its source gives it: built in, from a user's function, or from a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from bench.wire.layout import Layout
from bench.wire.nesting import KeyPath


@dataclass(frozen=True)
class Remark:
    """Something that the user should know of a model.

    A benchmark reports a note among its notes, and the other two as warnings. A server does not
    start after a refusal, and warns of the other two.
    """

    level: Literal["note", "warning", "refusal"]
    text: str


@dataclass(frozen=True)
class Source:
    model: Any  # a torch module, or any other object
    example: Any = None  # one unbatched state, if the source has one
    # The inputs that have the batch in dimension 1. With None, the dry run finds them.
    batch_second: frozenset[KeyPath] | None = None
    input_names: tuple[str, ...] = ()  # of a tuple's items, if the model's signature hides them
    remarks: tuple[Remark, ...] = ()
    # If `model` is a wrapper of ours, the module inside it, whose weights the user knows by name.
    wrapped: Any = None
    # Set for a wrapper that prepares its own inputs and calls `--model_method` itself. It gets
    # states of exactly this layout, at any precision and with any example.
    state: Layout | None = None
    # For a file with a fixed batch size of 1, how to export it without one.
    fixed_batch_remedy: str | None = None
    is_quantized: bool = False  # if only its reader can tell


@dataclass(frozen=True)
class SavedModel:
    """A live stable-baselines3 model, as it travels to a server's agent."""

    archive: bytes  # what `save` wrote
    statistics: bytes | None  # its VecNormalize, pickled
    has_env: bool  # if so, it is certain whether it has a VecNormalize
    model_args: dict[str, Any]


@dataclass(frozen=True)
class Given:
    """What a program hands over as objects, instead of what the `model` setting would load."""

    factory: Callable[..., Any] | None = None
    example: Any = None
    usual_example: Any = None  # of the server's first model, for one that brings none
