"""A device that only takes time: it waits for a cost curve's figure, and answers zeros."""

import time
from collections.abc import Callable

from bench.devices.protocol import BufferPair, Device
from bench.host.clock import Clock
from bench.store.curve import Curve
from bench.wire.layout import Signature

Stamps = tuple[int, int]
# A sleep overshoots by about this much, which is more than a small model costs on a GPU.
_SLEEP_ERROR_NS = 200_000


class SimulatedDevice(Device):
    """Runs one batch at a time. A ticket holds its batch's start and end times.

    The device spins for the last `sleep_error_ns` of each wait, so that it is not late.
    """

    name = "sim"

    def __init__(
        self,
        curve: Curve,
        signature: Signature,
        capacity: int,
        clock: Clock,
        pairs: int = 1,
        *,
        sleep: Callable[[float], None] = time.sleep,
        sleep_error_ns: int = _SLEEP_ERROR_NS,
    ) -> None:
        self.description, self.signature = curve.name, signature
        self.on_ready = lambda: None
        self._curve, self._clock = curve, clock
        self._sleep, self._sleep_error_ns = sleep, sleep_error_ns
        zeros = memoryview(bytes(capacity * signature.reply.nbytes))
        self.buffers = [
            BufferPair(memoryview(bytearray(capacity * signature.state.nbytes)), zeros)
            for _ in range(pairs)
        ]
        self._free_ns = 0

    def submit(self, buffer: int, count: int, in_place_at: int | None = None) -> Stamps:
        """Holds the caller for as long as launching the kernels would."""
        now_ns, count = self._clock(), self.padded(count)
        start_ns = max(now_ns, self._free_ns)
        self._free_ns = start_ns + round(self._curve.cost_us(count) * 1000)
        self._wait_until(now_ns + round(self._curve.host_cost_us(count) * 1000))
        return start_ns, self._free_ns

    def ready(self, ticket: Stamps) -> bool:
        return self._clock() >= ticket[1]

    def patience_ns(self, ticket: Stamps) -> int:
        return max(ticket[1] - self._clock() - self._sleep_error_ns, 0)

    def wait(self, ticket: Stamps) -> Stamps:
        self._wait_until(ticket[1])
        return ticket

    def _wait_until(self, until_ns: int) -> None:
        while (now_ns := self._clock()) < until_ns:
            # Even a sleep of zero releases the GIL, as CUDA's synchronise does while it spins.
            self._sleep(max(until_ns - now_ns - self._sleep_error_ns, 0) / 1e9)
