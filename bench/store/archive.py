"""An archive: tables of stamps, and a typed header that describes them, as one .npz file."""

import contextlib
import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Generic, TypeVar

import msgspec
import numpy as np
from msgspec import Struct

from bench.errors import BadInput, Damaged
from bench.store import codec, upgrade
from bench.store.sizes import MOST_INFLATION, Limit
from bench.store.tables import Tables

Header = TypeVar("Header")


class _Contents(Struct, Generic[Header], frozen=True):
    meta: Header
    tables: list[str]


@dataclass(frozen=True)
class Archive(Generic[Header]):
    header: Header
    tables: Tables  # by their kind, or in a group's archive by PROCESS/KIND

    def write(self, file: BinaryIO) -> None:
        contents = codec.encode({"meta": self.header, "tables": list(self.tables)}).encode()
        arrays: Any = {"header": np.frombuffer(contents, np.uint8), **self.tables}
        np.savez(file, **arrays)

    def encode(self) -> bytes:
        buffer = io.BytesIO()
        self.write(buffer)
        return buffer.getvalue()

    def require(self, names: list[str], path: Path) -> None:
        for name in names:
            if name not in self.tables:
                raise Damaged(path, f"it lacks the table `{name}`")


def read_archive(source: BinaryIO, kind: type[Header], path: Path, limit: Limit) -> Archive[Header]:
    """Read and check an archive. The checksums of an .npz file reveal damaged bytes."""
    size = source.seek(0, io.SEEK_END)
    limit.check(path, size)
    try:
        with np.lib.npyio.NpzFile(source, allow_pickle=False) as file:
            assert file.zip
            inflated = sum(member.file_size for member in file.zip.infolist())
            limit.check(path, inflated)
            if inflated > MOST_INFLATION * size:
                raise limit.refusal(path, f"inflating {MOST_INFLATION}-fold")
            arrays = {name: np.asarray(file[name]) for name in file.files}
            text = arrays["header"].tobytes()
    except BadInput:
        raise
    except MemoryError:
        raise BadInput(f"{path} does not fit into this machine's free memory") from None
    except Exception as error:  # zipfile, zlib and NumPy raise a dozen kinds between them
        raise Damaged(path, str(error) or type(error).__name__) from None
    contents = _decode_contents(text, kind, path)
    if missing := [name for name in contents.tables if name not in arrays]:
        raise Damaged(path, f"it lacks the table `{missing[0]}`")
    found = {
        name: upgrade.upgrade_table(name.rpartition("/")[2], arrays[name], path)
        for name in contents.tables
    }
    return Archive(contents.meta, found)


def _decode_contents(text: bytes, kind: type[Header], path: Path) -> _Contents[Header]:
    # Try a single pass first, which is five times as fast. The slow way explains what is wrong.
    with contextlib.suppress(ValueError, RecursionError):
        contents = msgspec.json.decode(text, type=_Contents[kind])  # type: ignore[valid-type]
        if 1 <= getattr(contents.meta, "format", 1) <= upgrade.SERVER_FORMAT:
            return contents
    loose = codec.convert(codec.parse(text, path), _Contents[codec.JsonObject], path)
    if "format" in loose.meta:  # a group's format is named by its run.json instead
        upgrade.check_format(loose.meta, path, upgrade.SERVER_FORMAT)
    return _Contents(codec.convert(loose.meta, kind, path), loose.tables)
