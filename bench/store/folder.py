"""The run folder: `run.json`, one file in `raw/` for each finished group, and the outputs."""

import contextlib
import fcntl
import itertools
import os
import shutil
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from bench.errors import BadInput, Damaged
from bench.store import codec, sizes, upgrade
from bench.store.archive import Archive, read_archive
from bench.store.codec import JsonObject
from bench.store.files import TEMP_FILES, reading, write_atomically, writing_atomically
from bench.store.headers import GroupHeader, TimingsHeader

PROFILE_PASS = -1  # in place of a repeat's number


class GroupId(NamedTuple):
    """Which measurement a group of processes makes. Both numbers count from 0."""

    point: int
    repeat: int


def read_json(path: Path) -> JsonObject:
    """A JSON file of ours, in a format that this release can read."""
    with reading(path) as file:
        content = codec.parse(sizes.read_json_bytes(file, path, sizes.OUR_JSON), path)
    upgrade.check_format(content, path)
    return content


def is_run_folder(path: Path) -> bool:
    return os.path.exists(RunFolder(path).header_path) or os.path.isdir(path / "raw")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.header_path = path / "run.json"
        self._made = False
        self.unlock: Callable[[], object] = lambda: None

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
        raise BadInput(f"{name} is not empty; name a new --run_dir")

    def lock(self) -> None:
        """Keep other commands from measuring into it, until `unlock` or this process's end."""
        descriptor = os.open(self.path, os.O_RDONLY)
        self.unlock = weakref.finalize(self, os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.unlock()
            raise BadInput(f"{self.path} is in use: another actorbench measures into it") from None
        except OSError:
            pass  # some network file systems cannot lock a folder, which is no reason not to run

    def remove_drafts(self) -> None:
        """Remove the half-written files of a killed process. Call it with the folder locked."""
        for temp in [*self.path.glob(TEMP_FILES), *self.path.glob(f"raw/{TEMP_FILES}")]:
            with contextlib.suppress(OSError):
                temp.unlink()

    def discard(self) -> None:
        """Undo `create`, when nothing was measured."""
        shutil.rmtree(self.path / "raw", ignore_errors=True)
        with contextlib.suppress(OSError):
            self.header_path.unlink(missing_ok=True)
            if self._made:
                self.path.rmdir()

    def write_header(self, header: Struct) -> None:
        write_atomically(self.header_path, codec.encode(header, indent=1))

    def read_header(self) -> JsonObject:
        """The content of run.json. Its `command` says which type in `headers` it has."""
        if not os.path.exists(self.header_path):
            raise BadInput(f"{self.path} is no run folder: it has no run.json")
        return upgrade.upgrade_header(read_json(self.header_path), lambda i: self.has(i, 0))

    def raw_path(self, point: int, repeat: int) -> Path:
        which = "profile" if repeat == PROFILE_PASS else f"repeat{repeat + 1}"
        return self.path / "raw" / f"point{point + 1}-{which}.npz"

    def has(self, point: int, repeat: int) -> bool:
        return self.raw_path(point, repeat).exists()

    def is_empty(self) -> bool:
        return not any(self.path.glob("raw/*.npz"))

    def repeats_of(self, point: int, planned: int) -> list[int]:
        """The repeats that were measured: planned ones, and any that were added after them."""
        added = itertools.takewhile(lambda n: self.has(point, n), itertools.count(planned))
        return [repeat for repeat in range(planned) if self.has(point, repeat)] + list(added)

    def save(self, point: int, repeat: int, group: Archive[GroupHeader]) -> None:
        with writing_atomically(self.raw_path(point, repeat)) as file:
            group.write(file)

    def load(self, point: int, repeat: int) -> Archive[GroupHeader]:
        path = self.raw_path(point, repeat)
        with reading(path) as file:
            return read_archive(file, GroupHeader, path, sizes.RAW)

    def save_timings(self, timings: Archive[TimingsHeader]) -> None:
        write_atomically(self.raw_path(0, 0), timings.encode())

    def load_timings(self) -> Archive[TimingsHeader]:
        path = self.raw_path(0, 0)
        with reading(path) as file:
            archive = read_archive(file, TimingsHeader, path, sizes.RAW)
        archive.require(["timings"], path)
        rows = archive.tables["timings"][["batch_size", "back_to_back", "served"]].tolist()
        timed = [row[0] for row in rows]
        if not rows or min(map(min, rows)) <= 0 or timed != sorted(set(timed)):
            raise Damaged(path, "its timings are not positive, or not in the order of their sizes")
        return archive

    def compared_path(self, side: str) -> Path:
        """Where a comparison keeps the report of its `old` or `new` side."""
        return self.path / "raw" / f"{side}.json"
