"""A stream for progress and warnings, whose reader may go away without ending the run."""

import os
from collections.abc import Callable
from typing import Any, TextIO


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
