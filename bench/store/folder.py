"""The run folder: `run.json`, one file in `raw/` for each finished group, and the outputs."""

import contextlib
import itertools
import json
import os
import shutil
import stat
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from bench.errors import BadInput, RunFailed
from bench.store.tables import Record

FORMAT = 1
PROFILE_PASS = -1  # in place of a repeat's number


def write_atomically(path: Path, content: bytes | str | Iterable[str]) -> None:
    """After any failure, `path` holds what it held before."""
    parts = [content] if isinstance(content, bytes | str) else content
    data = (part if isinstance(part, bytes) else part.encode(errors="replace") for part in parts)
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:100]}.{os.getpid()}.tmp")
    try:
        if _is_special(path):
            with path.open("wb") as file:
                file.writelines(data)
            return
        with draft.open("wb") as file:
            file.writelines(data)
        draft.replace(target)
    except OSError as error:
        raise RunFailed(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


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


def check_format(found: object, path: Path) -> None:
    if not isinstance(found, int) or found < 1:
        raise BadInput(f"{path} is damaged: it names no format version")
    if found > FORMAT:
        raise BadInput(f"{path} has format {found}, newer than our {FORMAT}; upgrade actorbench")


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Whatever is missing or malformed in a file is that file's damage."""
    try:
        yield
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise BadInput(f"{path} is damaged: {cause}") from None
    except RecursionError:
        raise BadInput(f"{path} is damaged: it nests too deeply") from None


def read_json(path: Path) -> dict[str, Any]:
    """A JSON file of ours, in a format that this release can read."""
    with reading(path):
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_format(content.get("format"), path)
        json.dumps(content, allow_nan=False)
    return content


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header_path = path / "run.json"
        self._made = False

    @staticmethod
    def create(name: str | None) -> "RunFolder":
        """Claim a new or empty folder. Of two runs that race for one, only one gets it."""
        stamp = time.strftime("reports/%Y%m%d-%H%M%S")
        later = (f"{stamp}-{n}" for n in itertools.count(2))
        for candidate in [name] if name else itertools.chain([stamp], later):
            folder = RunFolder(Path(candidate))
            try:
                folder._made = not folder.path.exists()
                folder.path.mkdir(parents=True, exist_ok=True)
                if not any(folder.path.iterdir()):
                    with contextlib.suppress(FileExistsError):
                        (folder.path / "raw").mkdir()
                        return folder
            except OSError as error:
                raise BadInput(f"cannot create {candidate}: {error.strerror}") from None
        raise BadInput(f"{name} is not empty; name a new --run_dir, or finish it with --resume")

    def discard(self) -> None:
        """Undo `create`, when nothing was measured."""
        shutil.rmtree(self.path / "raw", ignore_errors=True)
        with contextlib.suppress(OSError):
            self.header_path.unlink(missing_ok=True)
            if self._made:
                self.path.rmdir()

    def write_header(self, header: dict[str, Any]) -> None:
        write_atomically(self.header_path, json.dumps({"format": FORMAT, **header}, indent=1))

    def read_header(self) -> dict[str, Any]:
        if not os.path.exists(self.header_path):
            raise BadInput(f"{self.path} is no run folder: it has no run.json")
        return read_json(self.header_path)

    def raw_path(self, point: int, repeat: int) -> Path:
        which = "profile" if repeat == PROFILE_PASS else f"repeat{repeat + 1}"
        return self.path / "raw" / f"point{point + 1}-{which}.npz"

    def has(self, point: int, repeat: int) -> bool:
        return self.raw_path(point, repeat).exists()

    def is_empty(self) -> bool:
        return not any(self.path.glob("raw/*.npz"))

    def missing(self, points: int, repeats: int, profile: bool) -> list[tuple[int, int]]:
        """(point, repeat), interleaved so that slow changes of a machine touch all points alike."""
        passes = [*range(repeats), *[PROFILE_PASS] * profile]
        groups = ((point, repeat) for repeat in passes for point in range(points))
        return [group for group in groups if not self.has(*group)]

    def save(self, point: int, repeat: int, record: Record) -> None:
        write_atomically(self.raw_path(point, repeat), record.encode())

    def load(self, point: int, repeat: int) -> Record:
        path = self.raw_path(point, repeat)
        with reading(path):
            return Record.decode(path.read_bytes())
