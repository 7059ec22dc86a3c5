"""Between a web request's named arrays and the bytes of the engine's states and replies. No I/O."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from bench.client.codec import Codec
from bench.client.description import Description
from bench.errors import BadInput
from bench.wire import oip, openpi
from bench.wire.layout import Buffer
from bench.wire.names import Name, names_in

_MOST_NAMED = 10


class Arrays:
    """With an environment, requests hold its observations and replies its actions."""

    def __init__(self, description: Description) -> None:
        signature, adapter = description.signature, description.adapter
        self.codec = Codec(signature, description.slots.most_states, adapter)
        self.state, self._reply = description.state(), signature.reply
        self._openpi_inputs = names_in(self.state, openpi.STATE)
        self._openpi_outputs = names_in(self._reply, openpi.REPLY)
        self._inputs = [".".join(name) for name in names_in(self.state, oip.STATE)]
        self.outputs = [".".join(name) for name in names_in(self._reply, oip.REPLY)]

    def metadata(self, name: str) -> oip.ModelMetadata:
        inputs = [
            oip.TensorMetadata(own, oip.TEXT, (-1,))
            if field.is_text
            else oip.TensorMetadata(own, oip.datatype_of(np.dtype(field.dtype)), (-1, *field.shape))
            for own, field in zip(self._inputs, self.state.fields)
        ]
        outputs = [
            oip.TensorMetadata(own, oip.datatype_of(array.dtype), (-1, *array.shape[1:]))
            for own, array in self.to_oip(bytearray(self.codec.reply_bytes)).items()
        ]
        return oip.ModelMetadata(name, "actorbench", inputs, outputs)

    def from_openpi(self, values: Mapping[Name, Any]) -> bytes:
        """Keys that the model does not take are ignored, as openpi's own server does."""
        if missing := [name for name in self._openpi_inputs if name not in values]:
            raise BadInput(
                f"the request lacks {_listed(map('.'.join, missing))}; it has "
                f"{_listed(map('.'.join, values))}"
            )
        return self.codec.encode_one(self.state.build([values[n] for n in self._openpi_inputs]))

    def to_openpi(self, reply: bytearray) -> dict[Name, Any]:
        values = self._reply.tree.flatten(self.codec.decode_one(reply), "the reply")
        return dict(zip(self._openpi_outputs, values))

    def from_oip(self, inputs: Mapping[str, np.ndarray]) -> Buffer:
        if inputs.keys() != set(self._inputs):
            raise BadInput(f"the inputs are {_listed(self._inputs)}, not {_listed(inputs)}")
        arrays = []
        for name, field in zip(self._inputs, self.state.fields):
            array = inputs[name]
            if (field.is_text or not field.shape) and array.shape[1:] == (1,):
                array = array[:, 0]  # Triton's users give a scalar an axis
            if field.is_text and array.ndim != 1:
                raise BadInput(f"{name!r} must have one text for each state")
            arrays.append(array)
        return self.codec.encode_stacked(self.state.build(arrays))

    def to_oip(self, replies: bytearray) -> dict[str, np.ndarray]:
        arrays = self._reply.tree.flatten(self.codec.decode_stacked(replies), "the reply")
        return dict(zip(self.outputs, arrays))


def _listed(names: Iterable[str]) -> str:
    shown = [repr(name[:100]) for name in names]
    return ", ".join(shown[:_MOST_NAMED] + ["..."] * (len(shown) > _MOST_NAMED)) or "none"
