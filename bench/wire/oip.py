"""The Open Inference Protocol's messages: JSON, which binary tensors may follow. No I/O.

Both ends use this. Whatever cannot be decoded raises `BadInput`.
"""

import contextlib
import itertools
import json
import math
import struct
from collections.abc import Container, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
from msgspec import Meta, Struct

from bench.errors import BadInput, in_one_line
from bench.wire.casting import cast

Body = bytes | bytearray
STATE, REPLY = "state", "reply"  # the names of a bare array
JSON_LENGTH = "Inference-Header-Content-Length"  # the HTTP header of a message with binary tensors
TEXT = "BYTES"
DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    TEXT: np.dtype(object),
}
_DATATYPES = {dtype: name for name, dtype in DTYPES.items()}
# What JSON must hold for each kind of dtype. Some servers write NaN as null.
_LISTS: dict[str, Any] = {
    "b": list[bool],
    "u": list[int],
    "i": list[int],
    "f": list[float | None],
    "O": list[str],
}
_LONGEST_REPLY_JSON, _LONGEST_ERROR = 16 << 20, 1 << 16
_LENGTH = struct.Struct("<I")


class TensorMetadata(Struct, frozen=True):
    name: str
    datatype: str
    shape: Annotated[tuple[int, ...], Meta(max_length=17)]  # -1 is any length


class ModelMetadata(Struct, frozen=True):
    name: str = ""
    platform: str = ""
    inputs: list[TensorMetadata] | None = None
    outputs: list[TensorMetadata] | None = None


class _Parameters(Struct, frozen=True):
    binary_data_size: Annotated[int, Meta(ge=0)] | None = None
    binary_data: bool | None = None  # of a requested output
    binary_data_output: bool | None = None  # of a request
    classification: int | None = None  # these two are extensions that we lack
    shared_memory_region: str | None = None


class _Tensor(Struct, frozen=True):
    name: str
    datatype: str = ""
    shape: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(max_length=17)] = ()
    parameters: _Parameters | None = None
    data: Any = None


class _Header(Struct, frozen=True):
    id: str | None = None
    inputs: list[_Tensor] | None = None
    outputs: list[_Tensor] | None = None
    parameters: _Parameters | None = None
    error: Any = None


class Encoded(NamedTuple):
    body: bytes
    json_length: int | None  # None if all of it is JSON

    @property
    def headers(self) -> dict[str, str]:
        if self.json_length is None:
            return {"Content-Type": "application/json"}
        return {"Content-Type": "application/octet-stream", JSON_LENGTH: str(self.json_length)}


class Request(NamedTuple):
    id: str | None
    inputs: dict[str, np.ndarray]
    outputs: dict[str, bool]  # those that it asks for, and whether as binary; none means all
    wants_binary: bool  # if it names no outputs


class ErrorReply(BadInput):
    """The message holds an error in place of outputs."""


class LongJson(BadInput):
    """Decoding it would take many times its size in memory."""


def datatype_of(dtype: np.dtype) -> str:
    return _DATATYPES[dtype]


def encode(
    key: Literal["inputs", "outputs"],
    arrays: Mapping[str, np.ndarray],
    as_binary: Container[str],
    **more: Any,
) -> Encoded:
    """`as_binary` has the names of the arrays that follow the JSON, and `more` are further keys."""
    tensors, parts = [], []
    for name, array in arrays.items():
        tensor = {"name": name, "datatype": _DATATYPES[array.dtype], "shape": array.shape}
        if name in as_binary:
            parts.append(_to_bytes(array))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(parts[-1])}})
        else:
            tensors.append(tensor | {"data": _to_json(array)})
    header = msgspec.json.encode(more | {key: tensors})
    return Encoded(b"".join([header, *parts]), len(header) if parts else None)


def decode_request(body: Body, json_length: str | None, longest_json: float = math.inf) -> Request:
    """`json_length` is the value of the `JSON_LENGTH` header."""
    with _decoding():
        header, rest = _split(body, json_length, longest_json)
        (header.id or "").encode()  # it goes back in the reply, so it must be valid text
        usual = bool(header.parameters and header.parameters.binary_data_output)
        outputs = {}
        for output in header.outputs or []:
            own = output.parameters or _Parameters()
            if own.classification or own.shared_memory_region:
                raise ValueError("classification and shared memory are not supported")
            outputs[output.name] = usual if own.binary_data is None else own.binary_data
        return Request(header.id, _arrays(header.inputs or [], rest), outputs, usual)


def decode_reply(body: bytes, json_length: str | None) -> dict[str, np.ndarray]:
    with _decoding():
        header, rest = _split(body, json_length, _LONGEST_REPLY_JSON)
        if header.error:
            raise ErrorReply(str(header.error))
        return _arrays(header.outputs or [], rest)


def decode_metadata(body: bytes) -> ModelMetadata:
    with _decoding():
        return msgspec.json.decode(body, type=ModelMetadata)


def error_text(body: bytes) -> str:
    """What a reply with a bad status says."""
    body = body[:_LONGEST_ERROR]
    with contextlib.suppress(BadInput), _decoding():
        if error := msgspec.json.decode(body, type=_Header).error:
            return str(error)
    return body.decode(errors="replace")


@contextlib.contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, OverflowError, RecursionError, struct.error) as error:
        cause = in_one_line(error).partition(": ")[2]
        raise BadInput(f"the message breaks the Open Inference Protocol: {cause}") from None


def _split(body: Body, json_length: str | None, longest: float) -> tuple[_Header, memoryview]:
    length = int(json_length or 0) or len(body)
    if not 0 <= length <= len(body):
        raise ValueError(f"{JSON_LENGTH} is {length:,}, but it has {len(body):,} bytes")
    if length > longest:
        raise LongJson(f"its JSON has over {longest:,} bytes")
    # Unlike msgspec, `json` reads the -Infinity of a masked action.
    return msgspec.convert(json.loads(body[:length]), _Header), memoryview(body)[length:]


def _arrays(tensors: list[_Tensor], binary: memoryview) -> dict[str, np.ndarray]:
    arrays = {}
    for tensor in tensors:
        name, count = repr(tensor.name[:100]), math.prod(tensor.shape)
        if tensor.datatype not in DTYPES:
            raise ValueError(f"{name} has the datatype {tensor.datatype[:20]!r}")
        if tensor.name in arrays:
            raise ValueError(f"{name} comes twice")
        dtype, size = DTYPES[tensor.datatype], (tensor.parameters or _Parameters()).binary_data_size
        if size is None:
            array = _from_json(tensor.data, dtype, name)
        elif size > len(binary):
            raise ValueError(f"{name} has {size:,} bytes, but only {len(binary):,} follow")
        else:
            array, binary = _from_bytes(binary[:size], dtype), binary[size:]
        if len(array) != count:
            raise ValueError(f"{name} has {len(array):,} values for the shape {list(tensor.shape)}")
        arrays[tensor.name] = array.reshape(tensor.shape)
    if binary:
        raise ValueError(f"{len(binary):,} bytes follow its last tensor")
    return arrays


def _to_json(array: np.ndarray) -> Any:
    """msgspec is the faster, but would write infinity as null."""
    values = array.ravel().tolist()
    is_plain = array.dtype.kind != "f" or np.isfinite(array).all()
    return values if is_plain else msgspec.Raw(json.dumps(values))


def _from_json(data: Any, dtype: np.dtype, name: str) -> np.ndarray:
    while isinstance(data, list) and data and isinstance(data[0], list):  # rows may be nested
        data = list(itertools.chain.from_iterable(msgspec.convert(data, list[list])))
    values = msgspec.convert(data, _LISTS[dtype.kind])
    if dtype.kind == "f":
        return cast(np.array(values, np.float64), dtype, name)
    return (
        cast(np.array(values, np.int64), dtype, name)
        if dtype.itemsize < 8
        else np.array(values, dtype)
    )


def _to_bytes(array: np.ndarray) -> bytes:
    if array.dtype != object:
        return array.tobytes()
    texts = (text.encode() for text in array.ravel())
    return b"".join(_LENGTH.pack(len(text)) + text for text in texts)


def _from_bytes(data: memoryview, dtype: np.dtype) -> np.ndarray:
    if dtype.kind == "b":
        return np.frombuffer(data, np.uint8) != 0
    if dtype.kind != "O":
        return np.frombuffer(data, dtype)
    texts = []
    while data:
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > len(data):
            raise ValueError("a text is cut short")
        texts.append(str(data[_LENGTH.size : end], "utf-8"))
        data = data[end:]
    return np.array(texts, object)
