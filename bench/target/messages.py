"""From our states to a target's requests, and from its replies to our records. No I/O."""

from collections.abc import Sequence
from http import HTTPStatus
from typing import NamedTuple

import numpy as np

from bench.errors import BadInput
from bench.plan.target import Target
from bench.target.connections import authorization
from bench.target.contract import Input
from bench.target.streams import Failed, Reply, bad_status, http_message, server_timing_ms
from bench.wire import oip, openpi
from bench.wire.casting import cast
from bench.wire.layout import Buffer, Layout
from bench.wire.names import Name, squeezed, stacked_arrays

_LONGEST_SERVER_MS = 1e9


class Answer(NamedTuple):
    arrays: dict[Name, np.ndarray]
    server_ms: float | None  # the time that the server says it took


class Messages:
    def __init__(
        self, target: Target, state: Layout, inputs: Sequence[Input], is_binary: bool
    ) -> None:
        self._target, self._state, self._inputs = target, state, inputs
        self._authorization, self._is_binary = authorization(target), is_binary

    def request(self, states: Buffer) -> bytes:
        arrays = {
            own.name: array.astype(own.dtype, copy=False).reshape(own.shape)
            for own, array in zip(self._inputs, stacked_arrays(self._state, states))
        }
        if self._target.is_openpi:
            return openpi.encode({name: array[()] for name, array in arrays.items()})
        named = {name: array for (name,), array in arrays.items()}
        if self._is_binary:
            message = oip.encode("inputs", named, named, parameters={"binary_data_output": True})
        else:
            message = oip.encode("inputs", named, ())
        path, headers = f"{self._target.path}/infer", message.headers | self._authorization
        return http_message("POST", path, self._target, headers, message.body)

    def answer(self, reply: Reply) -> Answer:
        """Raises `Failed` for a reply that is no answer."""
        try:
            answer = _of_openpi(reply) if self._target.is_openpi else _of_oip(reply)
        except oip.ErrorReply as error:
            raise Failed("error", str(error)) from None
        except BadInput as error:
            raise Failed("malformed", str(error)) from None
        if not answer.arrays:
            raise Failed("malformed", "the reply holds no array of numbers")
        is_a_time = answer.server_ms is not None and 0 <= answer.server_ms < _LONGEST_SERVER_MS
        return answer if is_a_time else Answer(answer.arrays, None)


def _of_openpi(reply: Reply) -> Answer:
    values = openpi.decode(reply.body)
    if error := openpi.error_in(values):
        raise Failed("error", error)
    arrays = {
        name: np.asarray(value)
        for name, value in values.items()
        if isinstance(value, np.ndarray | int | float)
    }
    arrays = {name: a for name, a in arrays.items() if a.dtype.kind in "fiub" and a.size}
    server_ms = arrays.get(openpi.SERVER_MS)
    has_array = any(isinstance(value, np.ndarray) for value in values.values())
    if not has_array:  # a plain number by itself is more likely a code than an action
        arrays = {name: a for name, a in arrays.items() if name in (("action",), ("actions",))}
    return Answer(
        {name: a for name, a in arrays.items() if not (name and name[0].endswith("_timing"))},
        None if server_ms is None else float(server_ms.flat[0]),
    )


def _of_oip(reply: Reply) -> Answer:
    if reply.status != HTTPStatus.OK:
        raise bad_status(reply.status, oip.error_text(reply.body))
    arrays = oip.decode_reply(reply.body, reply.headers.get(oip.JSON_LENGTH.lower()))
    numbers = (((name,), a) for name, a in arrays.items() if a.dtype != object and a.size)
    return Answer(dict(numbers), server_timing_ms(reply))


def records_of(answer: Answer, reply: Layout, outputs: Sequence[Name], count: int) -> bytes:
    """The answer to `count` states. Raises `Failed` unless it has those outputs and shapes."""
    rows = np.zeros(count, reply.dtype)
    for name, column in zip(outputs, reply.columns(rows)):
        array = answer.arrays.get(name)
        if array is None:
            raise Failed("shape", f"the reply lacks {_shown(name)}")
        if array.shape != column.shape and squeezed(array.shape) != squeezed(column.shape):
            due = column.shape[1:] if count == 1 and array.ndim < column.ndim else column.shape
            raise Failed("shape", f"{_shown(name)} has shape {array.shape}, where {due} is due")
        try:
            column[:] = cast(array, column.dtype, "the reply").reshape(column.shape)
        except BadInput as error:
            raise Failed("shape", str(error)) from None
    return rows.tobytes()


def _shown(name: Name) -> str:
    return f"the output {'.'.join(name)!r}" if name else "its array"
