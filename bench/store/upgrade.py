"""Check a file's format, and upgrade what older releases wrote as it is read.

A field that was added to a type takes that type's default, and a setting takes the default in the
table of settings, so neither needs code here.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from bench.errors import BadInput, Damaged
from bench.store import tables
from bench.store.codec import JsonObject

FORMAT = 1
SERVER_FORMAT = 2  # of the chunks of a server's recording


def check_format(content: JsonObject, path: Path, newest: int = FORMAT) -> None:
    found = content.get("format")
    if not isinstance(found, int) or found < 1:
        raise Damaged(path, "it names no format version")
    if found > newest:
        raise BadInput(f"{path} has format {found}, newer than our {newest}; upgrade actorbench")


def upgrade_header(header: JsonObject, has_results: Callable[[int], bool]) -> JsonObject:
    """`has_results` says whether the point with that index was measured."""
    points = header.get("points")
    if header.get("command") != "advise" or "left_out" in header or not isinstance(points, list):
        return header
    # Release 0.1.0 left out the points with CUDA graphs if they failed, without recording that.
    left_out = [
        index
        for index, point in enumerate(points)
        if isinstance(point, dict) and point.get("cuda_graphs") and not has_results(index)
    ]
    return header | {"left_out": left_out}


def upgrade_table(kind: str, table: np.ndarray, path: Path) -> np.ndarray:
    """The table with today's columns. A column that was added since takes its default."""
    columns = tables.COLUMNS.get(kind)
    if columns is None:
        return table  # a later release added it, and nothing here reads it
    dtype, found = tables.dtype_of(columns), table.dtype.names or ()
    if table.ndim != 1 or table.dtype != tables.dtype_of(found):
        raise Damaged(path, f"its table `{kind}` is no table of 64-bit integers")
    if table.dtype == dtype:
        return table
    upgraded = np.empty(len(table), dtype)
    for name in columns:
        if name in found:
            upgraded[name] = table[name]
        elif (kind, name) in tables.DEFAULTS:
            upgraded[name] = tables.DEFAULTS[kind, name]
        else:
            raise Damaged(path, f"its table `{kind}` lacks the column `{name}`")
    return upgraded
