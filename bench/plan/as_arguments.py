"""Reword a message for a Python program: `--max_batch 1` becomes `max_batch=1`."""

import contextlib
import json
import re
import shlex
from collections.abc import Iterator

from bench.errors import BadInput, BenchError
from bench.host.streams import printable
from bench.plan.settings import SETTINGS

# A flag, and then what may be its value: text in a shell's quotes, or a word.
_FLAG = re.compile(
    rf"(?<![^\s(])--({'|'.join([*SETTINGS, 'skip'])})\b"
    r"""(?: ((?:'[^']*'|"'")+|\S*[^\s.,;:)]))?"""
)
_TRACEBACK_LINE = re.compile(r"\s|\w+(\.\w+)*(Error|Exception)\b")  # how a traceback's lines start


def with_arguments(text: str) -> str:
    first, *others = text.split("\n")
    others = [
        line if _TRACEBACK_LINE.match(line) else _FLAG.sub(_argument, line) for line in others
    ]
    return "\n".join([_FLAG.sub(_argument, first), *others])


def reworded(error: BenchError) -> BenchError:
    error.args = (printable(with_arguments(str(error))),)
    return error


@contextlib.contextmanager
def speaking_of_arguments() -> Iterator[None]:
    """Reword the errors of a Python entry point, to name arguments instead of flags."""
    try:
        yield
    except BenchError as error:
        reworded(error)
        raise


def _argument(match: re.Match[str]) -> str:
    name, word = match.groups()
    value = word and _as_python(name, word)
    return f"{name}={value}" if value else f"`{name}`{f' {word}' if word else ''}"


def _as_python(name: str, word: str) -> str | None:
    """The word after a flag as a Python value, or None if it is not that flag's value."""
    if word.startswith("'") and name != "model_args":
        return word
    try:
        value = SETTINGS[name].read(shlex.split(word)[0] if word.startswith("'") else word)
    except (BadInput, KeyError, ValueError):
        return word if word.isdecimal() else None
    if isinstance(value, dict):
        return repr(value)
    if not isinstance(value, str):
        return word if word in ("True", "False") or not word.isalpha() else None
    takes_any_word = _takes(name, "anything")
    return None if takes_any_word and word.isalpha() else json.dumps(value, ensure_ascii=False)


def _takes(name: str, word: str) -> bool:
    try:
        SETTINGS[name].read(word)
    except BadInput:
        return False
    return True
