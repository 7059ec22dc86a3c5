"""Read and write whole files, so that no failure leaves half of one."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from bench.errors import BadInput, RunFailed

TEMP_FILES = ".*.[0-9]*.tmp"  # the names under which `write_atomically` writes at first


@contextlib.contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None


def write_atomically(path: Path, content: bytes | str | Iterable[str]) -> None:
    """Replace the file's content. After any failure, `path` is unchanged."""
    parts = [content] if isinstance(content, bytes | str) else content
    data = (part if isinstance(part, bytes) else part.encode(errors="replace") for part in parts)
    with writing_atomically(path) as file:
        file.writelines(data)


@contextlib.contextmanager
def writing_atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that replaces `path` when the block ends without an error."""
    target = Path(os.path.realpath(path))
    temp = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
    try:
        if _is_special(path):
            with path.open("wb") as file:
                yield file
            return
        with temp.open("wb") as file:
            yield file
        temp.replace(target)
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            temp.unlink()


def _is_special(path: Path) -> bool:
    """/dev/null, a pipe and the like are written to, never replaced."""
    return os.path.exists(path) and not stat.S_ISREG(os.stat(path).st_mode)


def check_writable(path: Path) -> None:
    try:
        if path.is_dir():
            raise BadInput(f"cannot write {path}: it is a folder")
        if not _is_special(path):
            trial = path.with_name(f".{os.getpid()}.tmp")
            trial.touch()
            trial.unlink()
    except OSError as error:
        raise BadInput(f"cannot write {path}: {error.strerror}") from None
