"""A model as its source gives it: built in, from a user's function, or from a file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bench.serving.nesting import KeyPath


@dataclass(frozen=True)
class Source:
    model: Any  # a torch module, or any other object
    example: Any = None  # one unbatched state, if the source has one
    # The inputs that have the batch in dimension 1. With None, the dry run finds them.
    batch_second: frozenset[KeyPath] | None = None
    input_names: tuple[str, ...] = ()  # of a tuple's items, if the model's signature hides them
    # With an environment, the fields of the example that its observation does not fill.
    unobserved: frozenset[int] = frozenset()
    notes: tuple[str, ...] = ()  # for the user
    # If `model` is a wrapper of ours, the module inside it, whose weights the user knows by name.
    wrapped: Any = None


@dataclass(frozen=True)
class Given:
    """What a program hands over as objects, in place of what the point's `model` would give."""

    factory: Callable[..., Any] | None = None
    example: Any = None
