"""The tail of a recording: the events that are in no chunk yet, in blocks that outlive a kill.

A block is a file that its process maps into memory. It holds a header, then one MessagePack array
for each event, then zeros.
"""

import contextlib
import functools
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from bench.errors import BadInput, Damaged
from bench.store import codec, sizes, tables, upgrade
from bench.store.chunks import BufferedEvent, RecordedProcess
from bench.store.headers import Nanoseconds
from bench.store.user_values import plain

SUFFIX = ".tail"
# The last item of every event. MessagePack has no separators, so events are found by this.
END_BYTES = b"\xc4\x06\xff\xfeabtl"
END = msgspec.Raw(END_BYTES)
# The offset of a flag that is set if the events after this block could not be kept in a file.
GAP_FOLLOWS = 4
_FRAME = struct.Struct("<4s?I")
_MAGIC = b"abtt"

encode_event = msgspec.msgpack.Encoder(enc_hook=functools.partial(plain, limited=False)).encode
_Kind = Annotated[int, Meta(ge=tables.MARK, le=tables.DEVICE_BATCH)]
_Thread = Annotated[int, Meta(ge=0)]
_Record = tuple[_Kind, Any, Nanoseconds, Nanoseconds, _Thread, dict[str, Any] | None, msgspec.Raw]
_RECORDS = msgspec.msgpack.Decoder(list[_Record])
_UNDECODED = msgspec.msgpack.Decoder(
    tuple[_Kind, msgspec.Raw, Nanoseconds, Nanoseconds, _Thread, msgspec.Raw, msgspec.Raw]
)


class BlockHeader(RecordedProcess, frozen=True, kw_only=True):
    format: int
    number: int
    threads: dict[str, str]


@dataclass(frozen=True)
class SavedBlock:
    header: BlockHeader
    data: bytes
    first_event: int  # an offset into `data`
    gap_follows: bool


def encode_header(header: BlockHeader) -> bytes:
    text = codec.encode(header).encode()
    return _FRAME.pack(_MAGIC, False, len(text)) + text


def decode_events(data: bytes) -> tuple[list[BufferedEvent], int]:
    """The events, and how many more could not be decoded. What follows the last is ignored."""
    whole = data[: data.rfind(END_BYTES) + len(END_BYTES)] if END_BYTES in data else b""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        return _decode(whole), 0
    # One damaged event must not cost the others.
    events, records = [], whole.split(END_BYTES)[:-1]
    for record in records:
        with contextlib.suppress(ValueError, RecursionError):
            kind, name, start, end, thread, raw_args, _ = _UNDECODED.decode(record + END_BYTES)
            value = _decode_value(raw_args)
            args = value if isinstance(value, dict) else None
            events.append((kind, _decode_value(name), start, end, thread, args))
    return events, len(records) - len(events)


def _decode_value(value: msgspec.Raw) -> Any:
    try:
        return msgspec.msgpack.decode(value)
    except (ValueError, TypeError):  # a dict whose keys are records can be encoded, but not this
        return "<unreadable>"


def _decode(records: bytes) -> list[BufferedEvent]:
    array_header = struct.pack(">BI", 0xDD, records.count(END_BYTES))
    return [record[:6] for record in _RECORDS.decode(array_header + records)]


def read_block(path: Path) -> SavedBlock | None:
    """The block, or None if it is still empty or a running program has just removed it."""
    try:
        sizes.CHUNK.check(path, path.stat().st_size)
        data = path.read_bytes()
    except FileNotFoundError:
        return None
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from None
    if len(data) < _FRAME.size:
        return None
    magic, gap_follows, length = _FRAME.unpack_from(data)
    if magic != _MAGIC:
        raise Damaged(path, "it is no tail of a recording")
    first_event = _FRAME.size + length
    content = codec.parse(data[_FRAME.size : first_event], path)
    upgrade.check_format(content, path)
    header = codec.convert(content, BlockHeader, path)
    return SavedBlock(header, data.rstrip(b"\0"), first_event, gap_follows)
