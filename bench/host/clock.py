"""A process's clock, and which other processes share it."""

import socket
import time
from collections.abc import Callable

from bench.host.tracebacks import reraise_if_users

WORST_DRIFT = 200e-6  # of two clocks, each off by 100 ppm
Clock = Callable[[], int]


class SkewedClock:
    """`--clock_skew_s`: a clock that is rank x skew ahead, and drifts by up to 100 ppm."""

    def __init__(self, rank: int, skew_s: float) -> None:
        self._ahead_ns = round(rank * skew_s * 1e9)
        self._drift = (rank % 5 + 1) * 20e-6 * (-1) ** rank
        self.restart_drift()

    def restart_drift(self) -> None:
        """Called at the first probe, so that the offset reported there is known in advance."""
        self._origin_ns = time.perf_counter_ns()

    def __call__(self) -> int:
        now = time.perf_counter_ns()
        return now + self._ahead_ns + int((now - self._origin_ns) * self._drift)


def clock_host() -> str:
    """Equal for processes that can share a monotonic clock."""
    try:
        with open("/proc/sys/kernel/random/boot_id", "rb") as file:
            return f"{socket.gethostname()}/{file.read(8).decode()}"
    except OSError as error:
        reraise_if_users(error)
        return socket.gethostname()
