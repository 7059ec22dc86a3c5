"""All that differs between the commands, as one record for each."""

import argparse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from bench.plan.settings import SETTINGS

# What most people need, for a command that puts a load on a model.
COMMON = (
    "model",
    "env",
    "worker",
    "observers",
    "think_ms",
    "transport",
    "device",
    "max_batch",
    "max_wait_ms",
    "duration_s",
    "repeats",
    "config",
)


class AddFlag(Protocol):
    def __call__(self, *names: str, **options: Any) -> object: ...


@dataclass(frozen=True, kw_only=True)
class Command:
    name: str
    summary: str
    examples: list[str]
    act: Callable[[argparse.Namespace], int]  # returns the exit code
    # Takes a function that adds a flag, and one that adds another form of output than --json.
    add_flags: Callable[[AddFlag, AddFlag], None] = lambda add, add_form: None
    operands: str = ""
    measures: bool = True  # if so, torchrun's other ranks take part
    settings: tuple[str, ...] = tuple(SETTINGS)
    common: tuple[str, ...] = ()  # the settings that --help shows first
    # Those that it takes, since a scenario may have them, but that --help does not show.
    unused: tuple[str, ...] = ()
    # What --help shows, where the command's default is not the table's.
    defaults: Mapping[str, str] = field(default_factory=lambda: {"output_file_path": "none"})


def typed(parse_value: Callable[[str], Any]) -> Callable[[str], Any]:
    """One of `plan.values`' parsers, as the `type` of a flag."""

    def read(text: str) -> Any:
        try:
            return parse_value(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None

    return read
