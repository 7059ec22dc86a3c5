"""What identifies the content of a user's file, or of a folder such as a checkpoint's."""

import contextlib
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

_CHUNK_BYTES = 16 << 20
# A folder with more files, or with folders in it, is a data set or a place for outputs.
_MOST_IN_A_FOLDER = 64


class Digests:
    """Reads a file again only if its size or its times have changed."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, paths: list[str]) -> dict[str, str]:
        """A folder gives its files. What this host lacks, or cannot read, is left out."""
        found = {}
        for path in paths:
            with contextlib.suppress(OSError, ValueError):
                for file in _files_at(Path(path)):
                    found[str(file)] = self._digest(file)
        return found

    def _digest(self, file: Path) -> str:
        about = file.stat()
        key = about.st_dev, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns
        if key not in self._known:
            digest = hashlib.sha256()
            with file.open("rb") as opened:
                while chunk := opened.read(_CHUNK_BYTES):
                    digest.update(chunk)
                    self._beat()
            self._known[key] = digest.hexdigest()
        return self._known[key]


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.is_file() else []
    inside = sorted(path.iterdir())
    is_plain = len(inside) <= _MOST_IN_A_FOLDER and all(each.is_file() for each in inside)
    return inside if is_plain and not os.path.samefile(path, os.curdir) else []
