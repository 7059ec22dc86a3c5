"""What the serving loop needs of a device, and what a device needs of a model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from bench.serving.layout import Signature

if TYPE_CHECKING:
    from torch import Tensor

# What `submit` returns. Only the device that made a ticket knows what is in it.
Ticket = Any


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
    name: str  # such as cpu, cuda:0 or sim
    description: str
    signature: Signature
    buffers: list[BufferPair]

    def submit(self, buffer: int, count: int) -> Ticket:
        """Start on the first `count` states of that pair, which is the device's until `wait`."""

    def ready(self, ticket: Ticket) -> bool:
        """Whether `wait` would return at once."""

    def wait(self, ticket: Ticket) -> tuple[int, int]:
        """Block until the replies are there. Returns when the model began and ended."""

    def padded(self, count: int) -> int:
        """How many rows really run for a batch of `count`."""

    def close(self) -> None: ...


def run_batch(device: Device, count: int) -> tuple[int, int]:
    """Run the states in the first pair of buffers, and wait for them."""
    return device.wait(device.submit(0, count))
