"""What the serving loop needs of a device."""

from typing import Protocol

from bench.serving.layout import Signature


class Device(Protocol):
    name: str  # such as cpu, cuda:0 or sim
    description: str
    signature: Signature
    inputs: memoryview  # the bytes of the next batch's states; allocated once
    outputs: memoryview  # the bytes of the last batch's replies; allocated once

    def run(self, count: int) -> tuple[int, int]:
        """Run the first `count` states. Returns the host's clock at the model's start and end."""

    def padded(self, count: int) -> int:
        """How many rows really run for a batch of `count`."""
