"""Place a GPU's events on the host's clock. No torch and no I/O.

A GPU says only how far apart its events were. One that is recorded on an idle stream may fire at
once, or on a GPU that other processes use, milliseconds later, so no single event can tie the two
clocks together. But an event fires after we ask for it and before we see it. Those bounds carry
over from event to event, and widen only by the clocks' drift.
"""

from typing import Protocol, Self

from bench.host.clock import WORST_DRIFT


class Event(Protocol):
    def elapsed_time(self, later: Self, /) -> float:
        """In milliseconds."""


def between_ns(earlier: Event, later: Event) -> int:
    return round(earlier.elapsed_time(later) * 1e6)


class DeviceClock:
    """For one GPU. The last event that it has observed must not be recorded again."""

    def __init__(self) -> None:
        self._last: Event | None = None
        self._earliest_ns = self._latest_ns = self._likely_ns = 0  # of the last event

    def observe(
        self, event: Event, earliest_ns: int, latest_ns: int, was_awaited: bool = False
    ) -> None:
        """The event has fired between those two readings of the host's clock.

        `was_awaited` says that the host was blocked until the event, and so saw it at once.
        """
        earliest_ns = min(earliest_ns, latest_ns)
        if self._last is not None:
            since_ns = between_ns(self._last, event)
            drift_ns = round(abs(since_ns) * WORST_DRIFT) + 1
            low = max(earliest_ns, self._earliest_ns + since_ns - drift_ns)
            high = min(latest_ns, self._latest_ns + since_ns + drift_ns)
            if low <= high:  # or else the GPU's coarse ticks have added up, and we start afresh
                earliest_ns, latest_ns = low, high
        self._last, self._earliest_ns, self._latest_ns = event, earliest_ns, latest_ns
        self._likely_ns = latest_ns if was_awaited else earliest_ns

    def time_of(self, event: Event, not_before_ns: int) -> int:
        """When an event fired that is near the last observed one.

        The estimate may be off by microseconds, which must not put an event before its cause.
        """
        assert self._last is not None
        return max(self._likely_ns - between_ns(event, self._last), not_before_ns)
