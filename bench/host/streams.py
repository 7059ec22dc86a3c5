"""Write to a terminal: no text acts as a control code, and a reader may leave at any time."""

import os
import re
import sys
from collections.abc import Callable
from typing import Any, TextIO

# The C0 and C1 control codes but tab and newline, Unicode's line separators, and its bidi controls.
_CONTROLS = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069"
_IN_TEXT, _IN_A_LINE = re.compile(f"[{_CONTROLS}]"), re.compile(rf"[{_CONTROLS}\t\n]")


def printable(text: str) -> str:
    """The text with each control code as an escape, which JSON and Python both read back."""
    return _IN_TEXT.sub(_escape, text)


def printable_line(text: str) -> str:
    """Like `printable`, and tabs and newlines are escaped too."""
    return _IN_A_LINE.sub(_escape, text)


def _escape(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def say_on_stderr(text: str) -> None:
    """Print progress, a warning or an error."""
    print(printable(text), file=sys.stderr, flush=True)  # noqa: T201


class DiscardOnErrorStream:
    """Once a write fails, as after `| head` or on a closed terminal, all goes to /dev/null."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._try(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, act: Callable[[], object]) -> None:
        try:
            act()
        except OSError:
            discard_output(self._stream.fileno())


def discard_output(descriptor: int) -> None:
    """Or the interpreter would fail again, as it flushes on its way out."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, descriptor)
    os.close(nowhere)
