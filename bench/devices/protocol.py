"""What the serving loop needs of a device, and what a device needs of a model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

import numpy as np

from bench.wire.layout import Buffer, Signature

if TYPE_CHECKING:
    from torch import Tensor

# What `submit` returns. Only the device that made a ticket knows what is in it.
Ticket = Any
T = TypeVar("T")
MODEL_THREAD = "model"  # the name of a thread that a device starts to call the model


@dataclass(frozen=True)
class Model:
    """`call` takes a tensor for each field of the state, and returns one for each of the reply."""

    call: Callable[[list["Tensor"]], list["Tensor"]]
    signature: Signature


class BufferPair(NamedTuple):
    """Host memory for one batch, allocated once: the bytes of its states, and of its replies."""

    states: memoryview
    replies: memoryview


class Device(Protocol):
    """Devices inherit from this, for its defaults."""

    name: str  # such as cpu, cuda:0 or sim
    description: str
    signature: Signature
    buffers: list[BufferPair]  # two if batches overlap, and else one
    on_ready: Callable[[], None]  # a device may call this, from any thread, when a batch ends
    padded: Callable[[int], int] = int  # how many rows really run for a batch of that many states

    def adopt(self, states: np.ndarray) -> bool:
        """Whether `submit` can run states directly from this array of bytes, without a copy."""
        return False

    def submit(self, buffer: int, count: int, in_place_at: int | None = None) -> Ticket:
        """Start on the first `count` states of that pair, which is the device's until `wait`.

        With `in_place_at`, the states are those of the adopted array, from that one on.
        """

    def ready(self, ticket: Ticket) -> bool:
        """Whether `wait` would return at once."""

    def patience_ns(self, ticket: Ticket) -> int:
        """How long the caller may sleep before it asks `ready` again, or `on_ready` is called."""

    def wait(self, ticket: Ticket) -> tuple[int, int]:
        """Block until the replies are there. Returns when the model began and ended."""

    def in_model_thread(self, work: Callable[[], T]) -> T:
        """Run `work` in the thread that calls the model."""
        return work()

    def made_current(self) -> AbstractContextManager[object]:
        """Make this device current in a thread that may have chosen another GPU or stream."""
        return nullcontext()


def run_batch(device: Device, count: int) -> tuple[int, int]:
    """Run the states in the first pair of buffers, and wait for them."""
    return device.wait(device.submit(0, count))


def answer(device: Device, states: Buffer) -> bytes:
    """The replies to these encoded states. No other batch may be on the device."""
    pair, count = device.buffers[0], len(states) // device.signature.state.nbytes
    pair.states[: len(states)] = states
    run_batch(device, count)
    return bytes(pair.replies[: count * device.signature.reply.nbytes])
