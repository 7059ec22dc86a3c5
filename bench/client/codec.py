"""From a user's states to a request's bytes, and from a reply's bytes to the user's replies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from bench.environments.adapter import EnvAdapter
from bench.errors import BadInput
from bench.wire.casting import to_array
from bench.wire.layout import STATE, Buffer, Signature
from bench.wire.nesting import flatten_state, named


class Codec:
    """With an `adapter`, states are an environment's observations, and replies hold its actions."""

    encode_one: Callable[[Any], bytes]
    decode_one: Callable[[bytearray], Any]

    def __init__(
        self, signature: Signature, max_states: int, adapter: EnvAdapter | None = None
    ) -> None:
        self.max_states, self.state, self._reply = max_states, signature.state, signature.reply
        self.state_bytes, self.reply_bytes = signature.state.nbytes, signature.reply.nbytes
        self.example = adapter.example if adapter else signature.example_state
        self._adapter = adapter
        encode, decode = signature.state.encoder_of_one(), signature.reply.decoder_of_one()
        self.encode_one, self.decode_one = encode, decode
        if adapter:
            self.encode_one = lambda state: encode(adapter.state(state))
            self.decode_one = lambda data: adapter.reply(decode(data))

    def encode_many(self, states: Sequence[Any]) -> bytes:
        if len(states) > self.max_states:
            raise BadInput(
                f"infer.many got {len(states)} states, but states_per_request is "
                f"{self.max_states}; raise it"
            )
        return self._encode(states)

    def decode_many(self, data: Buffer) -> list[Any]:
        replies = self._reply.decode(data)
        return list(map(self._adapter.reply, replies)) if self._adapter else replies

    def encode_stacked(self, states: Any) -> Buffer:
        return (
            self._encode(_unstack(states)) if self._adapter else self.state.encode_stacked(states)
        )

    def decode_stacked(self, data: bytearray) -> Any:
        if not (self._adapter and data):
            return self._reply.decode_stacked(data)
        rows = [self._reply.tree.flatten(reply, "the reply") for reply in self.decode_many(data)]
        return self._reply.build([np.stack(column) for column in zip(*rows)])

    def _encode(self, states: Sequence[Any]) -> bytes:
        if not states:
            return b""
        return self.state.encode(
            list(map(self._adapter.state, states)) if self._adapter else states
        )


def _unstack(states: Any) -> list[Any]:
    """A vector environment's observations, one by one."""
    leaves, tree = flatten_state(states)
    arrays = [to_array(value, named(STATE, path)) for path, value in leaves.items()]
    if len({array.shape[:1] for array in arrays}) != 1 or not arrays[0].ndim:
        shapes = ", ".join(str(array.shape) for array in arrays)
        raise BadInput(f"stacked states need the same length along axis 0, unlike {shapes}")
    return [tree.unflatten(row) for row in zip(*arrays)]
