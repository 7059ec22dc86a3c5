"""All that a client must know of a model, and the pickle in which that travels."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import numpy as np

from bench.environments import adapter, observations
from bench.errors import RunFailed
from bench.wire.layout import Field, Layout, Signature
from bench.wire.nesting import Tree, TupleClass
from bench.wire.slots import Slots

_NUMBERS = "fiubU"  # the kinds of dtype that hold no objects


@dataclass(frozen=True)
class Description:
    slots: Slots
    signature: Signature
    adapter: adapter.EnvAdapter | None

    def state(self) -> Layout:
        """What a client sends: with an environment, its observation."""
        return Layout.of(self.adapter.example()) if self.adapter else self.signature.state

    def pickled(self) -> bytes:
        file = io.BytesIO()
        _Pickler(file).dump(self)
        return file.getvalue()


def unpickled(data: bytes, is_trusted: bool) -> Description:
    """From a server that is not trusted, only the plain classes of a description are made."""
    found = (pickle.Unpickler if is_trusted else _PlainUnpickler)(io.BytesIO(data)).load()
    if not isinstance(found, Description):
        raise RunFailed("the server sent no description of a model")
    return found


def _dtype(name: str) -> np.dtype:
    if np.dtype(name).kind not in _NUMBERS:
        raise RunFailed(f"the server's description of its model has the dtype {name}")
    return np.dtype(name)


def _array(dtype: str, shape: tuple[int, ...], data: bytes, is_scalar: bool) -> Any:
    array = np.frombuffer(bytearray(data), _dtype(dtype)).reshape(shape)
    return array[()] if is_scalar else array


class _Pickler(pickle.Pickler):
    """NumPy's own way back from a pickle would let a server write to any memory."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.dtype) and value.kind in _NUMBERS:
            return _dtype, (value.str,)
        if isinstance(value, np.ndarray | np.number | np.bool_) and value.dtype.kind in _NUMBERS:
            is_scalar = isinstance(value, np.generic)
            return _array, (value.dtype.str, value.shape, value.tobytes(), is_scalar)
        if isinstance(value, Layout):  # without what it has cached
            return Layout, (value.tree, value.fields)
        return NotImplemented


_PLAIN: tuple[Any, ...] = (
    *(Description, Slots, Signature, Layout, Field, Tree, TupleClass, _dtype, _array),
    *(adapter.EnvAdapter, adapter.Form, adapter.Actions),
    *(observations.Part, observations.OneHot, observations.Concatenated),
    *(observations.Reshaped, observations.ChannelsFirst),
)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        for known in _PLAIN:
            if (known.__module__, known.__qualname__) == (module, name):
                return known
        raise RunFailed(
            f"the model's states need {module}.{name}, and bench.connect runs no code that a "
            "server names; give the model arrays under keys of text or numbers"
        )
