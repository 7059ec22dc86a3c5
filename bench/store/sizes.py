"""The largest files that are read. A larger one is refused before it costs memory or time.

Each limit lies above the most that a run can write.
"""

import json
import os
from collections.abc import Iterator
from gzip import GzipFile
from pathlib import Path
from typing import BinaryIO, NamedTuple

from bench.errors import BadInput

MOST_OBJECTS = 20_000_000  # in a JSON file
MOST_INFLATION = 50  # of an archive; ours are not compressed, but a user may have done that
_BLOCK_BYTES = 1 << 20


class Limit(NamedTuple):
    most_bytes: int
    what: str
    remedy: str

    def check(self, path: Path, size: int) -> None:
        if size > self.most_bytes:
            raise self.refusal(path, in_units(self.most_bytes))

    def refusal(self, path: Path, most: str) -> BadInput:
        return BadInput(f"{path} passes the limit of {most} for {self.what}; {self.remedy}")


_RESTORE = "actorbench writes none so large, so restore it from a copy, or remove it"
OUR_JSON = Limit(
    512 << 20, "a run.json or report.json", "name a run folder or a report that actorbench wrote"
)
RAW = Limit(16 << 30, "a raw file", f"{_RESTORE} and measure again")
CHUNK = Limit(256 << 20, "one chunk or tail of a recording", "move that file out of the folder")


def in_units(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB".replace(".0", "") if size >> 30 else f"{size / 2**20:g} MiB"


def read_json_bytes(file: BinaryIO | GzipFile, path: Path, limit: Limit) -> bytes:
    """All that `file` holds, which may be gzipped. It is first measured, and nothing kept.

    Of a file that does not start as JSON, it returns only the start, which no parser accepts.
    """
    limit.check(path, os.fstat(file.fileno()).st_size)
    if os.path.isfile(path):  # a pipe can be read only once
        for _ in _blocks(file, path, limit):
            pass
        file.seek(0)
    return b"".join(_blocks(file, path, limit))


def _blocks(file: BinaryIO | GzipFile, path: Path, limit: Limit) -> Iterator[bytes]:
    size = objects = 0
    while block := file.read(_BLOCK_BYTES):
        size, objects = size + len(block), objects + block.count(b"{")
        limit.check(path, size)
        if objects > MOST_OBJECTS:
            raise limit.refusal(path, f"{MOST_OBJECTS:,} JSON objects")
        yield block
        if size == len(block) and not _starts_as_json(block):
            return


def _starts_as_json(block: bytes) -> bool:
    return block.decode(json.detect_encoding(block), errors="replace").lstrip()[:1] in "{["
