"""A device that only takes time: it waits for a cost curve's figure, and answers zeros."""

import time

from bench.host.clock import Clock
from bench.serving.devices.protocol import BufferPair
from bench.serving.layout import Signature
from bench.store.curve import Curve

# A sleep overshoots by about this much, which is more than a small model costs on a GPU.
_SLEEP_ERROR_NS = 200_000


class SimulatedDevice:
    name = "sim"

    def __init__(self, curve: Curve, signature: Signature, capacity: int, clock: Clock) -> None:
        self.description, self.signature = curve.name, signature
        self._curve, self._clock = curve, clock
        states = memoryview(bytearray(capacity * signature.state.nbytes))
        self.buffers = [BufferPair(states, memoryview(bytes(capacity * signature.reply.nbytes)))]

    def submit(self, buffer: int, count: int) -> tuple[int, int]:
        """The ticket is when the batch starts, and when it is due to end."""
        start_ns = self._clock()
        return start_ns, start_ns + round(self._curve.cost_us(count) * 1000)

    def ready(self, ticket: tuple[int, int]) -> bool:
        return self._clock() >= ticket[1]

    def wait(self, ticket: tuple[int, int]) -> tuple[int, int]:
        start_ns, until_ns = ticket
        while (now_ns := self._clock()) < until_ns:
            # Even a sleep of zero releases the GIL, as CUDA's synchronise does while it spins.
            time.sleep(max(until_ns - now_ns - _SLEEP_ERROR_NS, 0) / 1e9)
        return start_ns, now_ns

    def close(self) -> None:
        pass

    def padded(self, count: int) -> int:
        return count
