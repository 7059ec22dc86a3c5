"""Tables of integer stamps: the in-memory log, their columns, and their form on disk."""

import io
import json
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

# An observer's requests. A game's nth send is its nth receipt, and its slot's nth row in SERVED.
SENDS = ("game", "think_start", "due", "sent", "episode")  # episode is -1 when unmeasured
RECEIPTS = ("game", "received")
# An agent's requests in the order served, and its batches. `waited` is time blocked for requests.
SERVED = ("slot", "read", "states", "replied")
BATCHES = (
    *("closed", "forward_start", "forward_end", "ready", "done"),
    *("waited", "requests", "states", "padded", "reason"),
)
CLOSE_REASONS = ("all_in", "full", "deadline")
PROBES = ("round", "sent", "reference", "received")
CPU = ("at", "used")
GPU = ("at", "utilisation_percent", "memory_bytes", "power_mw")
PROFILE = ("kind", "name", "start", "end")  # kind indexes PROFILE_KINDS; name, the record's names
PROFILE_KINDS = ("kernel", "copy", "api", "operator")
TIMINGS = ("batch_size", "calls", "back_to_back", "served")
# A user's program. `name` and `detail` index the record's lists; detail is -1 for none.
EVENTS = ("kind", "name", "start", "end", "thread", "detail")
MARK, SPAN, IDLE_SPAN, DEVICE_SPAN, REQUEST, RECEIVED, BATCH, DEVICE_BATCH = range(8)


def dtype_of(columns: tuple[str, ...]) -> np.dtype:
    return np.dtype([(name, "<i8") for name in columns])


class Log:
    """An append-only table. Hot paths call `write(pack(...))`: no objects stay, so no GC runs."""

    def __init__(self, columns: tuple[str, ...]) -> None:
        self._dtype = dtype_of(columns)
        self._data = bytearray()
        self.pack = struct.Struct(f"<{len(columns)}q").pack
        self.write = self._data.extend

    def add(self, *row: int) -> None:
        self.write(self.pack(*row))

    def __len__(self) -> int:
        return len(self._data) // self._dtype.itemsize

    def table(self) -> np.ndarray:
        return np.frombuffer(bytes(self._data), self._dtype)


@dataclass(frozen=True)
class Record:
    """What one process, or a whole group, recorded: tables, and JSON that describes them."""

    meta: dict[str, Any]
    tables: dict[str, np.ndarray]

    def encode(self) -> bytes:
        """An .npz file, whose checksums reveal damage."""
        header = json.dumps({"meta": self.meta, "tables": list(self.tables)}).encode()
        arrays: dict[str, Any] = {"header": np.frombuffer(header, np.uint8), **self.tables}
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @staticmethod
    def decode(data: bytes) -> "Record":
        """Raises ValueError for any damage."""
        try:
            with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as file:
                header = json.loads(file["header"].tobytes())
                return Record(header["meta"], {name: file[name] for name in header["tables"]})
        except Exception as error:  # zipfile, zlib and NumPy raise a dozen kinds between them
            raise ValueError(str(error) or type(error).__name__) from None
