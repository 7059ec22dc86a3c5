"""Read the Chrome trace that torch.profiler writes, on any kind of GPU."""

import gzip
import json
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Raw, Struct

from bench.errors import BadInput, Damaged
from bench.store import sizes, tables

MOST_BYTES = 2**30  # of the JSON, after gunzip
_GZIP_MAGIC = b"\x1f\x8b"
_REPORT_EVERY = 50_000  # events
# For each `cat` in lower case, its kind. Early versions of torch wrote the last four.
_KINDS = {
    "kernel": tables.KERNEL,
    "gpu_memcpy": tables.COPY,
    "gpu_memset": tables.COPY,
    "cpu_op": tables.OPERATOR,
    "user_annotation": tables.ANNOTATION,
    "memcpy": tables.COPY,
    "memset": tables.COPY,
    "runtime": tables.API,
    "operator": tables.OPERATOR,
}
_API_ENDINGS = ("_runtime", "_driver")  # after cuda, xpu, mtia, privateuse1 and so on
_Microseconds = Annotated[float, Meta(ge=-4e15, le=4e15)]


class _Device(Struct):
    id: int = -1
    name: str = ""


class _File(Struct):
    events: list[Raw] | None = msgspec.field(name="traceEvents", default=None)
    devices: list[_Device] = msgspec.field(name="deviceProperties", default=[])
    base_ns: Annotated[int, Meta(ge=0, lt=2**62)] = msgspec.field(
        name="baseTimeNanoseconds", default=0
    )
    host_name: str | None = None


class _Event(Struct, gc=False):
    """Its `args`, which are most of a file, are never decoded."""

    ph: str = ""
    cat: str | None = None
    name: str | None = None
    pid: int | str | None = None
    tid: int | str | None = None
    ts: _Microseconds | None = None
    dur: _Microseconds | None = None


@dataclass(frozen=True, kw_only=True)
class ProfilerTrace:
    path: Path
    table: np.ndarray  # of `tables.PROFILE`, in nanoseconds since `wall_ns`
    names: list[str]
    wall_ns: int  # the time of day of its first event
    host: str | None
    pid: int | None  # of the profiled process
    device_names: list[str]  # of the GPUs that ran something


def read_profiler_trace(
    path: Path, progress: Callable[[float], None] = lambda share: None
) -> ProfilerTrace:
    try:
        file = msgspec.json.decode(_read_json(path), type=_File | list[Raw], strict=False)
        file = _File(events=file) if isinstance(file, list) else file
        if file.events is None:
            raise BadInput(f"{path} is no torch.profiler trace: it has no `traceEvents`")
        return _gather(path, file, file.events, progress)
    except msgspec.ValidationError as error:
        raise BadInput(f"{path} is no torch.profiler trace: {error}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        if "truncated" in str(error):
            raise BadInput(f"{path} is cut off: its JSON ends too early") from None
        raise BadInput(f"{path} is no torch.profiler trace, or is damaged: {error}") from None


def _read_json(path: Path) -> bytes:
    limit = sizes.Limit(MOST_BYTES, "a profiler's trace, after gunzip", "profile fewer steps")
    try:
        with path.open("rb") as file:
            is_packed = file.peek(2)[:2] == _GZIP_MAGIC
            data = sizes.read_json_bytes(
                gzip.GzipFile(fileobj=file) if is_packed else file, path, limit
            )
    except EOFError:
        raise BadInput(f"{path} is cut off: its gzip data ends too early") from None
    except (OSError, zlib.error) as error:
        raise BadInput(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    text = data.decode(json.detect_encoding(data), errors="replace")
    del data
    return text.encode()


def _gather(
    path: Path, file: _File, events: list[Raw], progress: Callable[[float], None]
) -> ProfilerTrace:
    decode = msgspec.json.Decoder(_Event, strict=False).decode
    log, names = tables.Log(tables.PROFILE), dict[str, int]()
    threads: dict[tuple[object, object], int] = {}
    origin_us, profiled_us = None, []
    for number, raw in enumerate(events):
        if not number % _REPORT_EVERY:
            progress(number / len(events))
        event = decode(raw)
        category = (event.cat or "").lower()
        kind = tables.API if category.endswith(_API_ENDINGS) else _KINDS.get(category)
        if event.ph != "X" or (kind is None and event.cat != "Trace"):
            continue
        if event.ts is None or event.dur is None:
            raise Damaged(path, f"event {number + 1:,} lacks its `ts` or its `dur`")
        if kind is None:  # the time for which the profiler ran
            profiled_us.append(event.ts + event.dur)
            continue
        # A time of day is too large for a float to hold to the nanosecond.
        origin_us = round(event.ts) if origin_us is None else origin_us
        start_ns = round((event.ts - origin_us) * 1000)
        end_ns = min(start_ns + round(max(event.dur, 0) * 1000), 2**62)
        name = names.setdefault(event.name or "", len(names))
        thread = threads.setdefault((event.pid, event.tid), len(threads))
        log.add(kind, name, start_ns, end_ns, thread, 0)
    if origin_us is None:
        raise BadInput(
            f"{path} is no torch.profiler trace, or an empty one: it has no operators, GPU calls "
            "or kernels"
        )
    table = log.table().copy()
    if profiled_us:
        _end_annotations(table, round((max(profiled_us) - origin_us) * 1000))
    first_ns = int(table["start"].min())
    table["start"] -= first_ns
    table["end"] -= first_ns
    # An event on a GPU has the device's number for its pid.
    pids = [pid for pid, _ in threads]
    on_gpu = np.isin(table["kind"], (tables.KERNEL, tables.COPY))
    numbers = np.array([pid if type(pid) is int and 0 <= pid < 2**31 else 0 for pid in pids])
    table["device"][on_gpu] = numbers[table["thread"][on_gpu]]
    used = set(np.unique(table["device"][on_gpu]).tolist())
    on_host = numbers[table["thread"][~on_gpu]]
    hosts, counts = np.unique(on_host, return_counts=True)
    return ProfilerTrace(
        path=path,
        table=table,
        names=list(names),
        wall_ns=file.base_ns + origin_us * 1000 + first_ns,
        host=file.host_name,
        pid=int(hosts[counts.argmax()]) if len(hosts) else None,
        device_names=[each.name for each in file.devices if each.id in used],
    )


def _end_annotations(table: np.ndarray, stopped_ns: int) -> None:
    """Clip annotations that were still open when the profiler stopped: their length is wrong."""
    is_annotation = table["kind"] == tables.ANNOTATION
    last_ns = int(table["end"][~is_annotation].max(initial=min(stopped_ns, 2**62)))
    ends = np.minimum(table["end"], np.maximum(table["start"], last_ns))
    table["end"][is_annotation] = ends[is_annotation]
